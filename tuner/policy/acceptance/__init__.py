"""What will be accepted? The answer belongs to the text, and never to the machine."""
