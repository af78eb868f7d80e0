"""What runs on a node. It imports only what a slim install has."""
