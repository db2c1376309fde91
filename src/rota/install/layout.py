"""The paths of an installed Rota."""

import os
from pathlib import Path

from rota.client.addresses import SHARED_HOME

PREFIX = Path("/opt/rota")
RELEASES = PREFIX / "releases"
CURRENT = PREFIX / "current"
COMMAND = Path("/usr/local/bin/rota")
UNIT = Path("/etc/systemd/system/rota.service")
HOME = Path(SHARED_HOME)
DATABASE = HOME / "rota.db"


def point(link: Path, target: Path) -> None:
    """Point a symlink at a target atomically, so that a command typed meanwhile finds the old target or the new."""
    draft = link.with_name(f".{link.name}.new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    os.replace(draft, link)
