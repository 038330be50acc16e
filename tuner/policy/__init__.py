"""Chooses a `Plan` for each step, and learns from each `Step`."""
