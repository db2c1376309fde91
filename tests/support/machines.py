"""Helpers that start a server in its own mount namespace, where a test can change how the machine looks.

Each function but `start_server` returns the shell commands for one change.
"""

import subprocess

from tests.support import needs

needed = needs.program("unshare", "setpriv", "mount")

CAPS_MAJOR = 60  # set aside for local use, so that no driver answers

# Nothing drives these devices, so opening one that is allowed gives ENXIO.
TRY_DEVICES = """
import errno, os, sys
for path in sys.argv[1:]:
    try:
        os.open(path, os.O_RDWR)
    except OSError as error:
        answers = {errno.ENXIO: "allowed", errno.EPERM: "denied", errno.EACCES: "denied", errno.ENOENT: "hidden"}
        print(answers[error.errno])
"""


def start_server(lab, *changes, prefix=()):
    become = f"setpriv --reuid {lab.user.pw_uid} --regid {lab.user.pw_gid} --init-groups" if lab.user else ""
    script = "\n".join([*changes, f"exec {become} {lab.program} server start"])
    command = [*prefix, "unshare", "--mount", "--propagation", "private", "sh", "-ec", script]
    started = subprocess.run(command, env=lab.env, cwd=lab.folder, capture_output=True, text=True, check=False)
    assert started.returncode == 0, started.stderr


def own_dev(cards):
    """Mount a /dev with the device files of these cards and of their current MIG instances."""
    devices = {"null": "1 3", "zero": "1 5", "full": "1 7", "random": "1 8", "urandom": "1 9", "tty": "5 0"}
    devices |= {"ptmx": "5 2", "nvidiactl": "195 255", "nvidia-uvm": f"{CAPS_MAJOR + 1} 0"}
    devices |= {f"nvidia-caps/nvidia-cap{minor}": f"{CAPS_MAJOR} {minor}" for minor in (1, 2)}
    for card in cards:
        devices[f"nvidia{card.minor}"] = f"195 {card.minor}"
        for minor in (minor for part in card.instances for minor in capability_minors(card, part)):
            devices[f"nvidia-caps/nvidia-cap{minor}"] = f"{CAPS_MAJOR} {minor}"
    return "\n".join(
        [
            "mkdir dev; mount -t tmpfs -o mode=755 dev dev; mkdir dev/pts dev/nvidia-caps; mkdir -m 1777 dev/shm",
            *(f"mknod -m 666 dev/{name} c {numbers}" for name, numbers in devices.items()),
            "mount -t devpts -o ptmxmode=000 devpts dev/pts; mount --rbind dev /dev",
        ]
    )


def capability_minors(card, instance):
    first = 3 + card.minor * 135 + instance.gi * 9
    return first, first + 1 + instance.ci


def capability_table():
    """Number the MIG capabilities as the driver does: 15 GPU instances a card, and 8 compute instances in each."""
    parts = ("", *(f"/ci{ci}" for ci in range(8)))
    names = [f"gpu{gpu}/gi{gi}{part}/access" for gpu in range(4) for gi in range(15) for part in parts]
    table = "\n".join(f"{name} {minor}" for minor, name in enumerate(["config", "monitor", *names], 1))
    return f"""
        mount -t tmpfs driver /proc/driver; mkdir /proc/driver/nvidia-caps
        echo '{table}' > /proc/driver/nvidia-caps/mig-minors
        printf 'Character devices:\\n195 nvidia\\n %s nvidia-caps\\n' {CAPS_MAJOR} > devices
        mount --bind devices /proc/devices
    """


def without_cgroups():
    return "mount -t tmpfs -o ro none /sys/fs/cgroup"


def without_version_1_devices():
    """Unmount the cgroup v1 devices controller, which leaves devices to cgroup v2."""
    return "if mountpoint -q /sys/fs/cgroup/devices; then umount /sys/fs/cgroup/devices; fi"


def like_ubuntu(restricted=1):
    """Return the changes that deny users a namespace, and show AppArmor's switch for that. They must come last.

    The kernel gives no user namespace to a process whose root has been mounted over.
    """
    return [
        "mkdir -p kernel/random; mount --bind /proc/sys/kernel/random kernel/random",
        f"echo {restricted} > kernel/apparmor_restrict_unprivileged_userns; mount --rbind kernel /proc/sys/kernel",
        "mount --rbind / /",
    ]


def without_bubblewrap():
    return "if command -v bwrap; then mount --bind /bin/false $(command -v bwrap); fi"
