"""Reads the options of sbatch, srun and salloc into a request."""
