"""Conversations on disk, under --slot-save-path. Start at `folder.py`."""
