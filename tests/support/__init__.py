import os

# No server that a test starts may look for this machine's own Podman or Docker.
os.environ["CONTAINER_HOST"] = "none"
