"""Chooses each step's drafts, and learns from what came of them. Start at `tuner.py`."""
