"""Runs as root in the virtual machine of test_version_2.py, and prints what became of each job."""

import json
import os
import sys
import time
import traceback
from pathlib import Path

from rota.engines import zipapp
from rota.engines.local import hierarchies
from rota.engines.local.launcher import Launcher
from rota.supervisor.cgroups import Cgroup
from rota.supervisor.spool import Identity, Spec, Spool

TOP = Path("/sys/fs/cgroup")
USER = 1000
JOBS = {
    "memory": "dd if=/dev/zero of=/dev/null bs=100M count=1",
    "processes": "exec 2> /dev/null; for n in $(seq 20); do sleep 600 & echo $n; done",
    "cores": "taskset 3 nproc",
    "devices": "cat /dev/nvidia0 /dev/nvidia1 /dev/nvidia2",
}


def serve(name):
    home = Path("/tmp", name)
    home.mkdir()
    claimed = hierarchies.claim("rota")
    cgroups = [each for each in claimed if each.controllers]
    launcher = Launcher(zipapp.build(home), claimed)
    found = {"controllers": [name for each in cgroups for name in each.controllers]}
    limits = {"memory": 32 << 20, "processes": 8, "cores": [1], "denied_devices": [[195, 0], [195, 2]]}
    identity = None if os.geteuid() else Identity(USER, USER, [])
    for job, script in JOBS.items():
        (home / job).mkdir()
        spool = Spool(str(home / job))
        spool.prepare(
            Spec(job, ["sh", "-c", script], "/", {"PATH": "/bin"}, identity=identity, cgroups=cgroups, **limits)
        )
        launcher.launch(spool)
        while not spool.status().cause:
            time.sleep(0.05)
        found[job] = [spool.status().cause, (home / job / "log").read_text() + spool.status().note]
    launcher.close()
    found["left"] = [each.name for hierarchy in claimed for each in Path(hierarchy.path).iterdir() if each.is_dir()]
    print("found", name, json.dumps(found), flush=True)


def serve_as_user(name, leaf):
    """In a cgroup that is delegated as systemd does it."""
    (TOP / name / leaf).mkdir(parents=True)
    for path in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
        os.chown(TOP / name / path, USER, USER)
    if os.fork() == 0:
        try:
            Cgroup([hierarchies.Hierarchy(str(TOP / name), 2, [])], leaf).enter()
            os.setuid(USER)
            serve(name)
        except Exception:
            traceback.print_exc(file=sys.stdout)
        os._exit(0)
    os.wait()


if __name__ == "__main__":
    serve("root")
    serve_as_user("delegated", "session")
    serve_as_user("crowded", "")
