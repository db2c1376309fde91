"""Gives a job its buckets through rclone, and sees that what it wrote reaches them."""
