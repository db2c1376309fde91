"""The Slurm-named commands. They ship beside the supervisor too, so they run on Python 3.8."""
