"""Turns machines that ssh reaches into a Slurm cluster.

surveys.py        checks hosts, and plans the changes to them
provisioner.py    makes the changes
configuration.py  writes slurm.conf and its companions
members.py        people, teams and limits, as sacctmgr commands
accounting.py     reads sacct and squeue
shells.py         runs scripts over ssh
scripts/          what runs on the hosts
"""
