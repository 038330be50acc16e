"""What stands behind `model.Context`: llama.cpp, or recorded answers."""
