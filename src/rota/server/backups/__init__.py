"""Backs up a server while it runs, and restores one. `rota backup` and `rota restore` run this as a process.

archives.py    writes and unpacks the archive
restoring.py   restores it, and keeps runs and their ids from being repeated
replaced.py    reads the records that a restore replaces
access.py      keeps revoked access revoked
"""
