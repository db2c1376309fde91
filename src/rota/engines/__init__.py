"""What runs a pool's work."""
