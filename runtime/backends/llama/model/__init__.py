"""A GGUF file: its tensors, its loaded weights and its tokenizer."""
