"""Twin-guided federated learning on Flower."""
