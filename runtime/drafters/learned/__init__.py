"""The head that spectune learns for a model that has none: its network and its file."""
