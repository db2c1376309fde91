"""`rota demo`: a throwaway server with simulated GPUs, a made-up history, and small jobs that really run.

lab.py     its machine, users and limits
past.py    last month's runs and charges
users.py   what its users submit today; work.py is their job
"""
