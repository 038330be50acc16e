"""What does a pass cost? The answer belongs to the machine, and never to the text."""
