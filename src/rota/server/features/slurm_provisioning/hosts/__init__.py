"""Turns machines that ssh reaches into a Slurm cluster. What runs on them is in scripts/."""
