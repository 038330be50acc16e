"""Models from Hugging Face: downloaded as GGUF, or converted to it."""
