"""llama.cpp's memory: forking it for a tree, and rolling it back in each family of model."""
