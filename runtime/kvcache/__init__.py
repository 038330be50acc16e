"""What stays cached, for whom, and where. Start at `manager.py`."""
