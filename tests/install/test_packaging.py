"""Rota away from its checkout, and what its client imports."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import rota
from tests.support import needs
from tests.support.lab import Lab
from tests.support.packages import build_wheel, copy_source, git_url

# Run with -S, so that no third-party package can be found.
ELSEWHERE = """
import sys
for name in ("fcntl", "termios", "pwd", "grp", "resource", "tty", "pty"):
    sys.modules[name] = None
import os, socket
for name in ("fork", "geteuid", "getuid", "pidfd_open", "O_PATH"):
    vars(os).pop(name, None)
del socket.AF_UNIX
sys.platform = "darwin"
"""
MAIN = "from rota.cli.main import main; main()"
SOURCE = str(Path(rota.__file__).parents[1])


def install(origin, folder):
    """Rota alone, beside the libraries of the tests' own environment. test_installation.py fetches them all."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--quiet"]
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", *options, origin], check=True)
    return folder / "bin"


@pytest.mark.not_quick
@pytest.mark.parametrize("package", [build_wheel, pytest.param(git_url, marks=needs.program("git"))])
def test_installed_outside_the_checkout_it_runs_a_job_and_knows_its_origin(package, tmp_path):
    origin = package(copy_source(tmp_path / "source"))
    programs = install(origin, tmp_path / "venv")
    (tmp_path / "source").rename(tmp_path / "gone")
    lab = Lab(tmp_path / "home", tmp_path, programs)
    try:
        where = lab("run", "--", "python", "-c", "import rota; print(rota.__file__)").stdout
        assert where.startswith(str(tmp_path / "venv"))
    finally:
        lab.close()
    (tmp_path / "gone").rename(tmp_path / "source")
    found = lab.execute("python", "-c", "from rota.install.origins import find; print(find(None))").stdout
    assert found.strip() == (origin.as_uri() if isinstance(origin, Path) else origin)


def test_off_linux_the_client_needs_only_the_standard_library_and_says_to_log_in(lab):
    def python(code, *arguments, **options):
        env = {"PYTHONPATH": SOURCE, "ROTA_HOME": None}
        return lab.execute(sys.executable, "-S", "-c", ELSEWHERE + code, *arguments, env=env, **options)

    python(
        "import rota.cli.main; rota.Client\nfor name in rota.cli.commands.SUMMARIES: rota.cli.commands.load(name)\n"
        "import rota.cli.commands.runs.foreground"
    )
    assert "usage: rota" in python(MAIN, "--help").stdout
    for command in (
        ["ls"],
        ["run", "--", "true"],
        ["submit", "--", "true"],
        ["server", "start"],
        ["server", "install"],
    ):
        error = python(MAIN, *command, status=1).stderr
        assert error == "rota: Rota's server runs only on Linux. Run `rota login` with the address of one.\n"


def test_the_frequent_commands_import_little(lab):
    lab.submit("--hold", "--", "true")
    (lab.folder / "job.sh").write_text("#!/bin/sh\n")
    for command in (["submit", "--", "true"], ["submit", "job.sh"], ["run", "--", "true"], ["ls"], ["ls", "--json"]):
        python = [sys.executable, "-S", "-X", "importtime", "-c", MAIN]
        report = lab.execute(*python, *command, env={"PYTHONPATH": SOURCE}).stderr
        imported = {line.rpartition("|")[2].strip() for line in report.split(os.linesep)}
        assert "rota.client.transport" in imported
        assert not imported & {"typing", "dataclasses", "pathlib", "subprocess", "asyncio", "shutil"}, command


def test_an_idle_server_and_its_helpers_load_no_large_library_that_they_do_not_use(lab):
    profiled = {"PYTHONPROFILEIMPORTTIME": "1"}
    lab("run", "--", "true", env=profiled)
    log = (lab.home / "server.log").read_text()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert {"rota.server.features.ssh_gateway.streams", "rota.storage.guard.watch"} <= imported
    assert not imported & {"asyncssh", "alembic", "jinja2", "httpx2", "duckdb", "rota.node.supervisor.main"}
