"""The code that runs on a node, beside a job. Start at spool.py, and then supervisor/main.py.

    supervisor/  one process for each attempt, which starts the job, watches it and records its outcome
    job/         the job's processes: how they are started, signalled and measured
    isolation/   cgroups, namespaces, mounts, containers, and filters for devices and ports
    gpus/        finding and reading GPUs, and all that is particular to their vendor
    exec/        commands, terminals and port forwarding into a running attempt
    steps/       the tasks that srun starts inside an attempt
    buckets/     object storage, mounted or copied with rclone
    pods/        the agent that runs a supervisor in a Kubernetes pod
    remote/      supervisors on Slurm clusters and cloud machines, and the server's helper there

    spool.py       the folder and records that a supervisor and the server share
    channel.py     their messages over a socket
    reactor.py     the event loop
    rendezvous.py  the variables by which a job's nodes find each other
    descriptors.py, folders.py, processes.py, sockets.py: small tools for Linux

It ships as a zipapp to machines that have only Python 3.8 and its standard library. Each import costs every
supervisor time and memory, so no __init__.py here imports another module of Rota's.
"""
