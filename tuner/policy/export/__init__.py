"""Which fixed setting should llama-server be given?"""
