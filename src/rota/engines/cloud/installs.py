"""Gives SkyPilot an environment of its own, since it holds back libraries that Rota uses."""

import asyncio
import os
import re
import shutil
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from rota.engines.cloud.providers import SKYPILOT, Provider
from rota.engines.links import last_words
from rota.engines.protocol import Unreachable

_WHOLE = "installed"
_PATIENCE = 1800
_AS_UV_CALLS_IT = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE"}
_installing: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)


async def installed_python(home: Path, provider: Provider) -> Path:
    """The first call takes a while. Raises Unreachable."""
    folder, package = home / "skypilot" / f"{provider.name}-{SKYPILOT}", f"skypilot[{provider.name}]=={SKYPILOT}"
    python = folder / "bin" / "python"
    async with _installing[folder]:
        if not ((folder / _WHOLE).exists() and python.exists()):
            try:
                async with asyncio.timeout(_PATIENCE):
                    await _install(package, folder, python)
            except (OSError, Unreachable) as error:
                raise Unreachable(
                    f"SkyPilot could not be installed ({str(error) or 'it took too long'}). "
                    f"Install {package} yourself, and name its Python with python=PATH"
                ) from error
    return python


def mirror_of(pip_settings: str) -> dict[str, str]:
    """The variables that send uv where pip goes, from the output of `pip config list`."""
    found = {
        (section, key): value for section, key, value in re.findall(r"^(\S+)\.([\w-]+)='(.*)'$", pip_settings, re.M)
    }
    return {
        variable: found[section, key]
        for section in ("global", "install", ":env:")  # the last wins
        for key, variable in _AS_UV_CALLS_IT.items()
        if (section, key) in found
    }


async def _install(package: str, folder: Path, python: Path) -> None:
    """With uv, since pip can search for hours among the releases of the providers' tools."""
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
    await _run(sys.executable, "-m", "venv", folder)
    await _run(python, "-Im", "pip", "install", "--quiet", "--no-input", "uv")
    mirror = mirror_of(await _run(python, "-Im", "pip", "config", "list"))
    await _run(folder / "bin/uv", "pip", "install", "--quiet", "--no-cache", "--python", python, package, **mirror)
    (folder / _WHOLE).touch()


async def _run(*command: str | Path, **defaults: str) -> str:
    process = await asyncio.create_subprocess_exec(
        *command,
        env=defaults | dict(os.environ),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        said = (await process.communicate())[0].decode(errors="replace")
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        raise Unreachable(last_words(said))
    return said
