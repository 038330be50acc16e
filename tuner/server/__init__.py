"""The daemon: its HTTP routes, its page, and the loop that serves them."""
