"""What the tests share: servers to drive, real system programs to run them against, and stand-ins for the rest."""

import os

# No server that a test starts may look for this machine's own Podman or Docker.
os.environ["CONTAINER_HOST"] = "none"
# Nor may one turn on lingering, or leave units behind, in this machine's own systemd.
if os.path.isdir("/run/systemd/system"):
    os.environ["ROTA_NO_SYSTEMD"] = "1"
