"""Images: from a file's bytes, through llama.cpp's mtmd, into the cache."""
