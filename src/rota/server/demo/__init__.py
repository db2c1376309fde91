"""`rota demo`: a throwaway server with simulated GPUs, a made-up history, and small jobs that really run.

lab.py     its machine, users, limits and history
users.py   what its users submit today; work.py is their job
"""
