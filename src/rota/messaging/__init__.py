"""The ways in which a message leaves the server. Each call blocks, so it belongs in a thread."""
