"""The engine for the machine that the server is on."""
