"""The engine for the machine that the server is on, with its isolation, its GPUs and its containers.

engine.py     the engine; settings.py has what an admin may set
machine.py    this machine as a node; gpus/ finds its cards
isolation.py  finds how jobs can be confined here; hierarchies.py makes the server's cgroups
leases.py     gives an attempt its port and its CPUs, which cores.py chooses
spec.py       writes an attempt's spool; launcher.py has a supervisor run it
watches.py    follows a supervisor to its outcome
storage.py    volumes, outputs and scratch space
containers/   Docker and Podman
"""
