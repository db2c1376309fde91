"""Values and their rules. Nothing here does I/O or imports the rest of Rota."""
