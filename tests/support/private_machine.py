"""A mount namespace in which Rota can be installed for real, while this machine's folders stay as they are."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.lab import Caller, Lab

# /var/lib/rota is a link, because a server names its cgroups for its folder, and those are not private.
# With /run hidden, nothing in here can reach this machine's systemd, Podman or Docker. Its personal servers are hidden
# too, or an install would wait for their GPUs.
_SET_UP = """
set -e
mount -t tmpfs tmpfs "$1"
for folder in /etc /opt /usr/local /var/lib; do
    mkdir -p "$1/changes$folder" "$1/work$folder"
    mount -t overlay overlay -o "lowerdir=$folder,upperdir=$1/changes$folder,workdir=$1/work$folder" "$folder"
done
[ ! -e /etc/resolv.conf ] || { cp -L /etc/resolv.conf /etc/resolv.copy; mv /etc/resolv.copy /etc/resolv.conf; }
mount -t tmpfs -o mode=755 tmpfs /run
rm -rf /opt/rota /var/lib/rota /usr/local/bin/rota /etc/systemd/system/rota*.service /etc/systemd/system/*/rota.service
ln -s "$2" /var/lib/rota
for home in $(cut -d: -f6 /etc/passwd); do
    [ ! -d "$home/.local/state/rota" ] || mount -t tmpfs tmpfs "$home/.local/state/rota"
done
echo ready
exec cat
"""


class Login(Caller):
    """A user of the private machine, with no ROTA_HOME, who runs the `rota` in `bin_folder`."""

    def __init__(self, machine, user=None, bin_folder=Path("/usr/local/bin")):
        super().__init__(machine.home, Path(user.pw_dir) if user else machine.folder, bin_folder, user)
        del self.env["ROTA_HOME"]
        self.env |= {"PATH": "/usr/local/bin:/usr/bin:/bin", "XDG_STATE_HOME": str(self.folder / ".state")}
        self.env.pop("SUDO_USER", None)
        become = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--init-groups"] if user else []
        self._enter = ["nsenter", f"--target={machine.pid}", "--mount", *become, "env", "-C", self.folder]
        self._identity = {}

    def popen(self, *command, **options):
        return super().popen(*self._enter, *command, **options)


class Machine:
    def __init__(self, pid, folder):
        self.pid, self.folder, self.home = pid, folder, folder / "home"

    def names(self, folder, pattern="*"):
        """Return the names in a folder, as the private machine sees it."""
        return sorted(path.name for path in Path(f"/proc/{self.pid}/root{folder}").glob(pattern))


@contextmanager
def private_machine(folder):
    for name in ("layers", "home"):
        (folder / name).mkdir()
    unshare = ["unshare", "--mount", "--propagation=private"]
    command = [*unshare, "sh", "-c", _SET_UP, "sh", folder / "layers", folder / "home"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, umask=0o022) as holder:
        assert holder.stdout.readline() == "ready\n"
        try:
            yield Machine(holder.pid, folder)
        finally:
            with suppress(FileNotFoundError):
                (folder / "home" / "server.log").unlink()  # a release that is meant to fail leaves a traceback
            Lab(folder / "home", folder).close()
