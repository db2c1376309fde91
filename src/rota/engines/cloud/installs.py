"""Gives SkyPilot an environment of its own, since it holds back libraries that Rota uses."""

import asyncio
import shutil
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from rota.engines.cloud.providers import SKYPILOT, Provider
from rota.engines.links import last_words
from rota.engines.protocol import Unreachable

_WHOLE = "installed"
_installing: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)


async def installed_python(home: Path, provider: Provider) -> Path:
    """The first call takes minutes."""
    folder, package = home / "skypilot" / f"{provider.name}-{SKYPILOT}", f"skypilot[{provider.name}]=={SKYPILOT}"
    python = folder / "bin" / "python"
    async with _installing[folder]:
        if not ((folder / _WHOLE).exists() and python.exists()):
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            await _run(package, sys.executable, "-m", "venv", folder)
            await _run(package, python, "-m", "pip", "install", "--quiet", "--no-input", package)
            (folder / _WHOLE).touch()
    return python


async def _run(package: str, *command: str | Path) -> None:
    streams = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*command, **streams, stderr=asyncio.subprocess.STDOUT)  # type: ignore[arg-type]
    try:
        said, _ = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        raise Unreachable(
            f"SkyPilot could not be installed ({last_words(said.decode(errors='replace'))}). "
            f"Install {package} yourself, and name its Python with python=PATH"
        )
