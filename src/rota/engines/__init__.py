"""Engines, which run a pool's work: local/, slurm/, kubernetes/ and cloud/.

protocol.py     what an engine must do; base.py has the class that all four extend
registry.py     the engines that a pool can be added with
spec.py         builds a supervisor's spec; zipapp.py packs the supervisor itself
spools.py       reads a spool's log and status, and talks to its supervisor
exec_client.py  runs commands in an attempt, and connects to its ports
artifacts.py, uploads.py, volumes.py: outputs, uploaded folders and volumes on the server's disk
remote/         spools on other machines, and the ssh connections of Slurm and cloud pools
"""
