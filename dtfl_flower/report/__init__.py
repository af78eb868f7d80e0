"""Turns run folders into a page, figures and tables."""
