"""The supervisor: one process for each attempt, which starts the job, watches it and records its outcome.

Start at main.py. Each other file is one of its duties, but for launcher.py, which forks supervisors for a local server.
"""
