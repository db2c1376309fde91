"""The `rota` command and `import rota`, in an image that has neither."""

import os
from pathlib import Path

import pytest

from tests.support.containers import PYTHON

OLD_PYTHON = os.environ.get("ROTA_TEST_OLD_PYTHON", "")
needs_old_python = pytest.mark.skipif(not OLD_PYTHON, reason="needs ROTA_TEST_OLD_PYTHON, a Python 3.8")

USE_THE_SDK = """
import os, sys, rota
rota.report(loss=0.5)
client = rota.Client()
mine, child = client.get(os.environ["ROTA_RUN_ID"]), client.wait(client.submit(["true"], name="child"))
print(sys.version_info.minor, mine.state, mine.started_at.tzname(), child.state)
print(mine.id)
"""
IMPORT_EVERYTHING = """
import importlib, pkgutil, rota, rota.cli.commands as commands
for module in pkgutil.walk_packages([rota.__path__[0] + "/client"], "rota.client."):
    importlib.import_module(module.name)
for name in commands.SUMMARIES.keys() - {"simulate"}:
    commands.load(name)
print("all")
"""


def with_old_python():
    """Return the option that puts Python 3.8 first on the image's PATH."""
    return "--mount", f"{Path(OLD_PYTHON).parents[1]}:/opt/image:ro"


@pytest.mark.parametrize("minor", [11, pytest.param(8, marks=needs_old_python)])
def test_the_command_and_the_sdk_work_with_nothing_installed(podman, shared, minor):
    bob = podman.serve(shared).bob
    options = "--image", PYTHON, "--name", "parent", *(with_old_python() if minor == 8 else ())
    script = 'python3 -c "$0"; rota show $ROTA_RUN_ID; rota ls; rota usage; srun true'
    lines = bob("run", *options, "--", "sh", "-ec", script, USE_THE_SDK).stdout
    assert lines.startswith(f"{minor} running UTC completed\n")
    assert "parent" in lines
    assert "0.5" in bob("metrics", lines.splitlines()[1]).stdout


@needs_old_python
def test_every_command_and_all_of_the_sdk_load_on_python_3_8(podman, lab):
    """If this fails, avoid what is new in the module that it names, or add a stand-in to client/backports.py."""
    job = "--image", PYTHON, *with_old_python(), "--", "python3", "-c", IMPORT_EVERYTHING
    assert podman.serve(lab)("run", *job).stdout == "all\n"


def test_rota_is_found_in_a_virtual_environment_and_after_a_script_replaces_its_paths(podman, lab):
    script = """
        python3 -m venv --without-pip /tmp/venv; /tmp/venv/bin/python -c 'import rota; print(rota.parameters())'
        export PYTHONPATH=/nowhere PATH=/usr/bin:/bin
        python3 -c 'import rota; print(rota.parameters())'; rota --version
    """
    assert podman.serve(lab)("run", "--image", PYTHON, "--", "sh", "-ec", script).stdout.startswith("{}\n{}\nrota ")


def test_no_package_of_the_images_is_shadowed_and_none_but_rota_is_added(podman, lab):
    script = """
        own=$(python3 -m site --user-site); mkdir -p $own; echo 'print("its own")' > $own/rota.py
        python3 -c 'import rota, importlib.util as util; print(util.find_spec("yaml"), util.find_spec("fastapi"))'
        srun rota --version
    """
    job = "--image", PYTHON, "--env", "PYTHONUSERBASE=/tmp/own", "--", "sh", "-ec", script
    assert podman.serve(lab)("run", *job).stdout.startswith("its own\nNone None\nrota ")
