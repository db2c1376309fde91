"""Slurm's syntax: options, `#SBATCH` directives, host lists and log names.

The client, the server and the supervisor all use it, so it runs on Python 3.8 with the standard library only.
"""

CLUSTER = "rota"
