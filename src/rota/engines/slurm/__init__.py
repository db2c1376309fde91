"""Runs attempts as jobs of an existing Slurm cluster. docs/clusters.md says how."""
