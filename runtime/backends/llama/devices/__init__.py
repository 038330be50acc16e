"""ggml's devices, local and remote, and which layers go on each."""
