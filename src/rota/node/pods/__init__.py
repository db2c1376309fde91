"""What runs in a Kubernetes pod, whose image has nothing from Rota.

A pod starts with no job in it, running the source text of boot.py. That receives the zipapp from the server through a
forwarded port, and becomes the pod agent (agent.py). The agent fills the spool, starts the supervisor, and sends back
what it writes. For an image without Python, an init container first copies one in (lending.py).
"""

# On a volume of the pod's own.
TOP = "/rota"
PYTHON, ZIPAPP, SPOOL, HOSTS = (f"{TOP}/{name}" for name in ("python", "supervisor.pyz", "spool", "hosts"))
RCLONE, BUCKETS = f"{TOP}/rclone", f"{TOP}/buckets"
OUTPUTS, SCRATCH = f"{TOP}/outputs", f"{TOP}/scratch"

# A pod has its own network, so these never clash. The agent and the exec server listen only on loopback.
AGENT_PORT, PROBE_PORT, STEPS_PORT, MASTER_PORT, EXEC_PORT = range(19470, 19475)
