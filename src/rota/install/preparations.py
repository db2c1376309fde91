"""Changes the machine's settings as `rota doctor` would advise, and changes them back at an uninstall.

Each change is offered only where it is needed, and where it costs the machine's other programs nothing.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

from rota.engines.local.settings import ContainerSettings
from rota.install import layout, programs, service
from rota.model.errors import RotaError

_RECORD = layout.PREFIX / "changes.json"
_DROP_IN = Path(f"{layout.UNIT}.d/persistence.conf")
_PERSISTENCE = """\
# Written by `rota server prepare`. The driver forgets persistence mode at each boot.
[Service]
ExecStartPre=-/usr/bin/env timeout 60 nvidia-smi -pm 1
"""
# Each has a program of its own name.
_PACKAGES = {"buildah": "everyone can build images", "slirp4netns": "each container has a network of its own"}
# No other package is removed for one, since that could be Docker's own runc.
_TO_INSTALL = {
    "apt-get": ("update", "install --yes --no-install-recommends --no-remove {}"),
    "dnf": ("install --assumeyes {}",),
    "zypper": ("--non-interactive install {}",),
}
_CDI_FILE = Path("/etc/cdi/nvidia.yaml")
_PODMAN_SOCKET = "podman.socket"
_TIMEOUT = ("timeout", "--kill-after=5", "120")  # a failing driver can block for ever


@dataclass
class Changes:
    """What has been changed, for an uninstall to change back."""

    files: dict[str, list[str | None]] = field(default_factory=dict)  # the text before, if there was one, and after
    units: list[str] = field(default_factory=list)  # those that were enabled

    @classmethod
    def load(cls) -> Self:
        return cls(**json.loads(_RECORD.read_bytes())) if _RECORD.exists() else cls()

    def save(self) -> None:
        _RECORD.write_text(json.dumps(asdict(self)))

    def write(self, path: Path, text: str) -> None:
        self.files[str(path)] = [_read(path), text]
        self.save()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def restore(self, path: Path) -> None:
        """Put a file back as it was, unless someone has changed it since."""
        before, after = self.files.pop(str(path))
        if _read(path) == after:
            if before is None:
                path.unlink()
                with suppress(OSError):
                    path.parent.rmdir()
            else:
                path.write_text(before)
        self.save()


@dataclass(frozen=True)
class Preparation:
    summary: str
    apply: Callable[[Changes], None]


def needed() -> list[Preparation]:
    return [*_for_the_driver(), *_for_containers()]


def apply(preparations: list[Preparation]) -> list[str]:
    """Make the changes, and return an error for each that failed. One failure does not stop the rest."""
    changes, errors = Changes.load(), []
    for preparation in preparations:
        try:
            preparation.apply(changes)
        except (RotaError, OSError) as error:
            errors.append(str(error))
    return errors


def undo() -> None:
    changes = Changes.load()
    for path in list(changes.files):
        changes.restore(Path(path))
    for unit in changes.units:
        with suppress(RotaError):  # its package may have gone
            _output("systemctl", "disable", "--now", unit)
    _RECORD.unlink(missing_ok=True)


def _for_the_driver() -> Iterator[Preparation]:
    modes = _ask("nvidia-smi", "--query-gpu=persistence_mode", "--format=csv,noheader").splitlines()
    if "Disabled" in modes:
        summary = "Turn on NVIDIA's persistence mode, now and at each boot, so that idle GPUs answer at once."
        yield Preparation(summary, _turn_on_persistence)
    has_cdi = any(any(Path(folder).glob("*nvidia*")) for folder in ContainerSettings().cdi_folders)
    if modes and shutil.which("nvidia-ctk") and not has_cdi:
        yield Preparation(f"Write {_CDI_FILE}, so that containers can have GPUs.", _write_cdi_file)


def _turn_on_persistence(changes: Changes) -> None:
    _output("nvidia-smi", "-pm", "1")
    if layout.UNIT.exists() and not _DROP_IN.exists():
        changes.write(_DROP_IN, _PERSISTENCE)
        if _has_systemd():
            _output("systemctl", "daemon-reload")


def _write_cdi_file(changes: Changes) -> None:
    changes.write(_CDI_FILE, _output("nvidia-ctk", "cdi", "generate") + "\n")


def _for_containers() -> Iterator[Preparation]:
    docker = Path("/run/docker.sock").exists() and not Path("/run/docker.sock").is_symlink()
    if not (docker or shutil.which("podman")):
        return
    if not docker and _has_systemd() and _ask("systemctl", "is-enabled", _PODMAN_SOCKET) != "enabled":
        yield Preparation(f"Enable {_PODMAN_SOCKET}, so that runs can have --image.", _enable_podman)
    manager = next(filter(shutil.which, _TO_INSTALL), None)
    for package, purpose in _PACKAGES.items():
        if manager and not shutil.which(package):
            yield Preparation(f"Install the package {package}, so that {purpose}.", partial(_install, manager, package))


def _install(manager: str, package: str, _: Changes) -> None:
    """Install a package. An uninstall leaves it, as other programs may have come to use it."""
    for options in _TO_INSTALL[manager]:
        command = [manager, *options.format(package).split()]
        programs.output("env", "DEBIAN_FRONTEND=noninteractive", *command, failure=f"`{' '.join(command)}` failed")


def _enable_podman(changes: Changes) -> None:
    _output("systemctl", "enable", "--now", _PODMAN_SOCKET)
    changes.units.append(_PODMAN_SOCKET)
    changes.save()


def _has_systemd() -> bool:
    return isinstance(service.find(), service.Systemd)


def _read(path: Path) -> str | None:
    return path.read_text() if path.exists() else None


def _output(*command: str) -> str:
    return programs.output(*_TIMEOUT, *command, failure=f"`{' '.join(command)}` failed")


def _ask(*command: str) -> str:
    """Return a program's output, or nothing if it is missing or fails."""
    with suppress(RotaError):
        return _output(*command)
    return ""
