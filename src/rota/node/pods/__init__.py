"""The supervisor in a Kubernetes pod, whose image has nothing of Rota's.

The pod starts with the text of boot.py. That takes the zipapp from the server, through a forwarded
port, and becomes the porter, which fills the spool, starts the supervisor, and sends back what it writes.
"""

# On a volume of the pod's own.
TOP = "/rota"
PYTHON, ZIPAPP, SPOOL, HOSTS = (f"{TOP}/{name}" for name in ("python", "supervisor.pyz", "spool", "hosts"))
RCLONE, BUCKETS = f"{TOP}/rclone", f"{TOP}/buckets"
OUTPUTS, SCRATCH = f"{TOP}/outputs", f"{TOP}/scratch"

# A pod has a network of its own, so these never clash. The porter's and the entrance are open only on loopback.
AGENT_PORT, PROBE_PORT, STEPS_PORT, MASTER_PORT, EXEC_PORT = range(19470, 19475)
