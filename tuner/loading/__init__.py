"""From settings to loaded models and drafters."""
