#!/usr/bin/python3 -I
"""Stands in for nvidia-container-runtime-hook, which Docker runs as it starts a container that asked for GPUs.

It makes the cards' device files, and an empty file for one library of each capability that was asked for. The file
/etc/cdi/minors has each card's minor number, by its UUID.
"""

import json
import os
import stat
import sys
from pathlib import Path

LIBRARIES = {"compute": "cuda", "utility": "nvidia-ml", "video": "nvidia-encode", "graphics": "EGL_nvidia"}

state = json.load(sys.stdin)
config = json.loads(Path(state["bundle"], "config.json").read_text())
variables = dict(each.split("=", 1) for each in config["process"]["env"])
root = Path(f"/proc/{state['pid']}/root{config['root']['path']}")
minors = json.loads(Path("/etc/cdi/minors").read_text())
os.umask(0)
for minor in map(minors.get, variables["NVIDIA_VISIBLE_DEVICES"].split(",")):
    os.mknod(root / f"dev/nvidia{minor}", stat.S_IFCHR | 0o666, os.makedev(195, minor))
(root / "driver").mkdir(0o755)
for capability in variables["NVIDIA_DRIVER_CAPABILITIES"].split(","):
    (root / f"driver/lib{LIBRARIES[capability]}.so").touch()
