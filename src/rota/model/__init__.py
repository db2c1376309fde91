"""The values that several subjects share, and their rules. Nothing here does I/O or imports the rest of Rota."""
