"""The peer algorithms, one to a file."""
