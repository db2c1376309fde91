"""Runs attempts as jobs of an existing Slurm cluster, through one login for each account.

engine.py           the engine; settings.py has a pool's settings
account_session.py  one account's login, and the polling of its jobs
cluster.py          calls Slurm's commands; nodes.py reads sinfo's nodes, and refusals.py sbatch's errors
job.py              one attempt as one Slurm job; records.py stores its state, and outcomes.py reads its result
options.py          the options that ask Slurm for what a run asked for
spools.py           writes a spool on the cluster; wrappers.py has the shell that Rota puts there
storage.py          volumes and outputs; buckets.py has buckets
"""
