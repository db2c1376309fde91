"""A shared server on a small filesystem, in a mount namespace that the test enters and leaves."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

from tests.support.shared import SHARED, Shared

_NEW_MOUNTS, _OWN_FOLDER = 0x20000, 0x200  # CLONE_NEWNS and CLONE_FS
_MAKE = {"ext4": ["mkfs.ext4", "-q", "-m0", "-N", "20000"], "xfs": ["mkfs.xfs", "-q"]}

libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def own_mount_namespace():
    folder = os.getcwd()
    with open("/proc/thread-self/ns/mnt") as earlier:
        assert libc.unshare(_NEW_MOUNTS) == 0
        try:
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            yield
        finally:
            assert libc.unshare(_OWN_FOLDER) == libc.setns(earlier.fileno(), _NEW_MOUNTS) == 0
            os.chdir(folder)


@contextmanager
def small_disk(folder, kind):
    """Mount a 400M filesystem on `folder`, with no reserve for root. Use it in a mount namespace of your own."""
    folder.mkdir()
    if kind == "tmpfs":
        source = ["-t", "tmpfs", "-o", "size=400M,nr_inodes=20000,mode=755", "tmpfs"]
    else:
        subprocess.run(["truncate", "-s", "400M", image := folder.with_suffix(".img")], check=True)
        subprocess.run([*_MAKE[kind], image], check=True)
        source = ["-o", "loop", image]
    subprocess.run(["mount", *source, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
        folder.with_suffix(".img").unlink(missing_ok=True)


@contextmanager
def shared_on_small_disk(folder, kind, bin_folder, users, config=SHARED):
    """Yield a server like the fixture `shared`, on a small disk.

    Everyone can write in `.data`, or $DATA, on that disk. Their homes are not on it.
    """
    with own_mount_namespace(), small_disk(folder, kind):
        shared = Shared(folder, bin_folder, users).configure(config)
        shared.data = folder / "data"
        shared.data.mkdir()
        shared.data.chmod(0o1777)
        try:
            for member in (shared.alice, shared.bob, shared.carol):
                member.env["DATA"] = str(shared.data)
                shared("user", "add", member.name)
            yield shared
        finally:
            shared.close()
