"""What runs on a Slurm cluster or a cloud machine, which the server reaches only over ssh.

helper.py      the remote helper, which runs programs and reads and writes files for the server
supervisor.py  a supervisor that takes its requests as files
slurm.py       that supervisor as a Slurm batch script
cloud.py       that supervisor on a cloud machine
"""
