"""Tuning by trials: what to try next, and when to give up on a trial."""
