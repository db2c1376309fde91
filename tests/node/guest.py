"""Runs as root in the virtual machine of test_version_2.py, and prints what became of each job."""

import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from rota.engines import zipapp
from rota.engines.local import hierarchies
from rota.engines.local.isolation import Isolation
from rota.engines.local.launcher import Launcher
from rota.node.isolation.cgroups import Cgroup
from rota.node.spool import Identity, Spec, Spool

TOP = Path("/sys/fs/cgroup")
USER = 1000
JOBS = {
    "memory": "dd if=/dev/zero of=/dev/null bs=100M count=1",
    "processes": "exec 2> /dev/null; for n in $(seq 20); do sleep 600 & echo $n; done",
    "cores": "taskset 3 nproc",
    "devices": "cat /dev/nvidia0 /dev/nvidia1 /dev/nvidia2",
    "ports": "nc -l -p 8000 -e echo hi & until nc 127.0.0.1 8000 2> /dev/null; do sleep 0.1; done",
}


def serve(name, jobs):
    isolation = Isolation(f"rota-{name}")
    (own,) = (Path(each.path) for each in isolation.hierarchies)
    found = run(jobs, isolation) if jobs else {}
    found["controllers"] = [name for each in isolation.cgroups for name in each.controllers]
    found["closes_ports"] = isolation.closes_ports
    found["hints"] = {check.name: check.hint for check in isolation.checks() if check.hint}
    found["above"] = own.with_name("cgroup.subtree_control").read_text().split()
    found["left"] = [each.name for each in own.iterdir() if each.is_dir()]
    print("found", name, json.dumps(found), flush=True)


def run(jobs, isolation):
    home, found = Path(tempfile.mkdtemp()), {}
    launcher = Launcher(zipapp.build(home), isolation.hierarchies)
    limits = {"memory": 32 << 20, "processes": 8, "cores": [1], "denied_devices": [[195, 0], [195, 2]]}
    limits |= {"identity": None if os.geteuid() else Identity(USER, USER, []), "cgroups": isolation.cgroups}
    limits |= {"port_filter": isolation.port_filter(USER, [])}
    for job in jobs:
        (home / job).mkdir()
        spool = Spool(str(home / job))
        spool.prepare(Spec(job, ["sh", "-c", JOBS[job]], "/", {"PATH": "/bin"}, **limits))
        launcher.launch(spool)
        while not spool.status().cause:
            time.sleep(0.05)
        found[job] = [spool.status().cause, (home / job / "log").read_text() + spool.status().note]
        found[f"peak of {job}"] = spool.status().peak_memory
    launcher.close()
    return found


def serve_as_user(name, leaf, passed_on, jobs):
    """In a cgroup that is delegated as systemd does it."""
    (TOP / name / leaf).mkdir(parents=True)
    (TOP / name / "cgroup.subtree_control").write_text(passed_on)
    for path in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
        os.chown(TOP / name / path, USER, USER)
    if os.fork() == 0:
        try:
            Cgroup([hierarchies.Hierarchy(str(TOP / name), 2, [])], leaf).enter()
            os.setuid(USER)
            serve(name, jobs)
        except Exception:
            traceback.print_exc(file=sys.stdout)
        os._exit(0)
    os.wait()


if __name__ == "__main__":
    (TOP / "cgroup.subtree_control").write_text("+memory +pids")  # as systemd leaves it
    serve("stock", [])
    serve_as_user("partial", "session", "+memory +pids", [])
    (TOP / "cgroup.subtree_control").write_text("+cpuset")
    serve("root", JOBS)
    serve_as_user("delegated", "session", "+memory +pids +cpuset", JOBS)
    serve_as_user("crowded", "", "", [])
    serve_as_user("threaded", "", "+pids +cpuset", ["cores"])
