"""The engine for the machine that the server is on, with its isolation, its GPUs and its containers."""
