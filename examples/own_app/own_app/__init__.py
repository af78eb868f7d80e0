"""A Flower app that uses dtfl-flower in two places: its strategy and one client mod."""
