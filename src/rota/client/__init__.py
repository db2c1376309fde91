"""The way to a server: a small transport, and the typed SDK over it. Standard library only."""
