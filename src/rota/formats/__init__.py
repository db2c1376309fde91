"""What people write, read into model values."""
