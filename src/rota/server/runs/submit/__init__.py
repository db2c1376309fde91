"""Submitting a run: parsing what was typed, admission, the choice of sizes and nodes, and queueing.

parsing.py         turns a submit call into a `Request`; fields.py parses each option, and slurm/ reads Slurm's
variables.py       builds the job's environment; environments.py stores it
admission.py       decides the pool, the team, the limits and who pays
grants.py          works out CPUs, memory and GPUs; node_choice.py chooses the nodes that it may use
service.py         validates requests and queues them
pages.py           the console's forms for a new job and a new notebook; again.py fills one from an earlier job
"""
