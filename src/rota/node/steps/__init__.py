"""Job steps: the tasks that srun starts inside an attempt.

srun reserves CPUs and GPUs at the first node's roster, then asks each chosen node for a keeper, which
runs that node's tasks. A step lasts as long as those connections. The server has no part in it.
"""
