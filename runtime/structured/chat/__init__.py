"""llama.cpp's chat formats. The daemon uses `template.py`; the rest runs in other processes."""
