"""Runs attempts as jobs of an existing Slurm cluster, through one login for each account."""
