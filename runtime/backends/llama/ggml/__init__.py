"""ggml's operations outside any model, for the learned head, self-tests and timings."""
