"""Paying participants, and the game that payments set up."""
