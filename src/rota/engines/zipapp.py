"""Packs the supervisor as one file that any Python 3.8 can run."""

import hashlib
import zipfile
from pathlib import Path

import rota.supervisor

_MAIN = "import sys\nfrom rota.supervisor.launcher import main\nmain(sys.argv[1:])\n"


def build(folder: Path) -> Path:
    """Named for its contents, so that an upgrade changes nothing under running supervisors."""
    files = {"__main__.py": _MAIN, "rota/__init__.py": ""}
    for source in sorted(Path(rota.supervisor.__file__).parent.glob("*.py")):
        files[f"rota/supervisor/{source.name}"] = source.read_text()
    path = folder / f"supervisor-{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}.pyz"
    if not zipfile.is_zipfile(path):
        draft = path.with_suffix(".new")
        with zipfile.ZipFile(draft, "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
        draft.chmod(0o644)
        draft.replace(path)
    return path
