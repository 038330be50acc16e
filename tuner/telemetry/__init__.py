"""What the daemon tells of itself: metrics, `/status` and the log."""
