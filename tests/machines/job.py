"""A job for the guests: `job.py FOLDER SECONDS`. It notes what happens to it in FOLDER/RUN.log.

It holds shared memory and a semaphore, as a DataLoader does, and checks them when FOLDER/RUN.check appears. After
SIGTERM it takes SECONDS to save. Started again after that, it ends at once. It has nothing open in FOLDER meanwhile,
so nothing but the order of a shutdown keeps that mounted.
"""

import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path

folder, seconds = Path(sys.argv[1]), float(sys.argv[2])
run = os.environ["ROTA_RUN_ID"]
libc, memory, signals = ctypes.CDLL(None), Path("/dev/shm", run), []
IPC_CREAT = 0o1000


def note(line):
    with (folder / f"{run}.log").open("a") as log:
        print(line, file=log)


def has_network():
    try:
        socket.create_server(("10.9.0.1", 0)).close()
    except OSError:
        return False
    return os.path.islink("/run/systemd/units/invocation:systemd-networkd.service")  # it is there while that runs


if os.environ["ROTA_RESTARTS"] != "0":
    note("resumed")
    sys.exit()
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda number, _: signals.append(signal.Signals(number).name))
memory.touch()
libc.semget(os.getpid(), 1, IPC_CREAT | 0o600)
note(" ".join(["started", *(name for name in os.environ if name.startswith(("XDG_SESSION", "DBUS")))]))
while not signals:
    time.sleep(0.5)
    if (check := folder / f"{run}.check").exists():
        check.unlink()
        whole = memory.exists() and libc.semget(os.getpid(), 1, 0) >= 0 and Path(os.environ["XDG_RUNTIME_DIR"]).is_dir()
        note("whole" if whole else "broken")
time.sleep(seconds)
note(f"saved after {' '.join(signals)}, {'online' if has_network() else 'offline'}")
