"""The decode loop: it schedules, drafts, verifies and reports. Start at `engine.py`."""
