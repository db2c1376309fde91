"""Slurm's way of writing things, for the client, the server and the supervisor alike. It runs on Python 3.8."""

CLUSTER = "rota"
