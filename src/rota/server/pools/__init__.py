"""Pools. A pool is a set of nodes behind one engine, like a Slurm partition.

registry.py      finds pools and their nodes
service.py       adds, changes and removes pools, and drains nodes
computes.py      computes, which are named selections of a pool's nodes
enforcement.py   closes this machine's GPUs to plain logins
routes.py        the API; pages.py is the console's page
"""
