"""A job's processes: how they are started (spawn.py), and then signalled, measured and reaped (job.py).

The supervisor, the exec server and the step server all start their processes through this package.
"""
