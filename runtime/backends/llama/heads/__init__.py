"""Heads in GGUF files, which llama.cpp runs on the target's hidden states."""
