"""The handlers. `inference.py` and `monitoring.py` list the routes."""
