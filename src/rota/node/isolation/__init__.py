"""Keeps a job within its limits and apart from other jobs, with Linux's own means.

cgroups.py        limits on memory, processes, cores and devices
bpf.py, ports.py  eBPF filters for a cgroup's devices and network ports
namespaces.py     the mount and IPC namespaces that an attempt's processes share
binds.py          bind mounts for a plain process
container.py      the same for a process that joins a container
container_init.py a container's first process, and its PID and network namespaces
network.py        a container's way to the outside, and its published ports
seccomp.py        the system calls that a container is refused
mount_sources.py  opens what is to be mounted, as the job's owner
kernel.py         the system calls
"""
