"""Engines, which run a pool's work: local/, slurm/, kubernetes/ and cloud/.

protocol.py says what an engine must do, base.py has what all four share, and spec.py builds a supervisor's spec.
remote/ reaches other machines for the last three.
"""
