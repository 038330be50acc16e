"""llama.cpp, through its C bindings. Importing any module in here loads the library."""
