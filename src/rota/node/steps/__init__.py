"""Job steps: the tasks that srun starts inside an attempt.

srun connects to a node's step server (server.py). It reserves CPUs and GPUs in the first node's step table (table.py),
then asks each chosen node for a stepd (stepd.py), which runs that node's tasks. A step lasts as long as those
connections. The Rota server has no part in it.
"""
