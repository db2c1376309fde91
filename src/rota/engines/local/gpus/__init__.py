"""This machine's GPUs: finding them, and closing them to processes outside Rota."""
