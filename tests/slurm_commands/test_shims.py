"""The Slurm-named programs: in a job, and wherever someone installs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import rota
from rota.engines import zipapp
from rota.slurm_syntax.shims import COMMANDS, shim
from tests.support import batch, machines, needs
from tests.support.driver import Driver, rtx4090s


@pytest.mark.parametrize(("shebang", "options"), [("#!/bin/bash -l", []), ("#!/bin/bash", ["--export=NONE"])])
def test_a_login_shell_still_finds_them(lab, shebang, options):
    lines = batch.run(lab, "sh -c 'command -v srun'; srun echo ran", *options, shebang=shebang)
    assert (Path(lines[-2]).parents[1], lines[-1]) == (lab.home, "ran")


def test_a_job_can_submit_another(lab):
    assert batch.run(lab, "sbatch -W -o child --wrap 'srun printenv SLURM_NTASKS SLURM_JOB_ID'", "-n2") == [
        "Submitted batch job 1001"
    ]
    assert (lab.folder / "child").read_text() == "1\n1001\n"


@pytest.mark.skipif("ROTA_TEST_OLD_PYTHON" not in os.environ, reason="needs ROTA_TEST_OLD_PYTHON, a Python 3.8")
def test_every_command_works_on_python_3_8(lab, tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    for name in COMMANDS:
        (old / name).write_bytes(shim(name, os.environ["ROTA_TEST_OLD_PYTHON"], str(zipapp.build(tmp_path))))
        (old / name).chmod(0o755)
    body = f"""
        set -e; PATH={old}:$PATH
        srun -l -t1 --export=ALL,A=1 -o %j.step printenv A; cat $SLURM_JOB_ID.step
        exec > /dev/null
        sbatch -W --wrap true; sbatch --test-only --wrap true; salloc true; SLURM_JOB_ID= srun true
        squeue; squeue -l; sacct; sinfo; sshare; sacctmgr list user; scancel 1001
        scontrol show job $SLURM_JOB_ID; scontrol show node; scontrol show partition; scontrol show config
    """
    assert batch.run(lab, body)[0] == "0: 1"


@needs.root
@machines.needed
@needs.program("bwrap")
def test_steps_run_in_the_jobs_sandbox(rootless):
    Driver(rootless, cards := rtx4090s(2))
    machines.start_server(rootless, machines.own_dev(cards))
    catches = batch.waiter("a", first='trap "echo caught; exit 7" USR1')
    body = f"""
        ls /dev/nvidia[0-9]; srun sh -c 'ls /dev/nvidia[0-9]'
        srun {catches} 2> /dev/null & await a.0; kill -USR1 $!; wait $!; echo $?
    """
    own, *rest = batch.run(rootless, body, "--gpus=1")
    assert rest == [own, "caught", "7"]


def test_installed_shims_work_and_can_be_installed_again(lab):
    folder = lab.folder / "my bin"
    assert "Add it to your PATH" in lab("shims", "install", folder, env={"PATH": "/nowhere"}).stderr
    assert "PATH" not in lab("shims", "install", folder, env={"PATH": folder}).stderr
    assert sorted(path.name for path in folder.iterdir() if "-" not in path.name) == list(COMMANDS)
    box = lab.execute(folder / "container-deploy", "box").stdout.strip()
    assert box in lab.execute(folder / "container-list").stdout
    assert "idle_timeout" in lab.execute(folder / "check-limits").stdout
    assert lab.execute(folder / "srun", "echo", "hello").stdout == "hello\n"


def test_installing_never_replaces_or_hides_a_real_slurm_unasked(lab):
    real, links = lab.folder / "real", lab.folder / "links"
    for folder in (real, links):
        folder.mkdir()
    (real / "squeue").write_text("real")
    (real / "squeue").chmod(0o755)
    (links / "squeue").symlink_to(real / "squeue")
    assert "is not Rota's" in lab("shims", "install", links, env={"PATH": "/nowhere"}, status=3).stderr
    assert f"{real}/squeue" in lab("shims", "install", "other", env={"PATH": real}, status=3).stderr
    assert (os.listdir(links), (lab.folder / "other").exists()) == (["squeue"], False)

    lab("shims", "install", "--force", links, env={"PATH": real})
    assert ({*os.listdir(links)} > {*COMMANDS}, (real / "squeue").read_text()) == (True, "real")
    lab("shims", "install", "--no-slurm", real, env={"PATH": real})
    assert ((real / "container-retire").exists(), (real / "squeue").read_text()) == (True, "real")
    assert "cannot be written" in lab("shims", "install", "--force", real / "squeue", status=2).stderr


def test_a_shim_can_name_a_python_that_a_shebang_cannot(tmp_path):
    python, program = tmp_path / "it's a python", tmp_path / "srun"
    python.symlink_to(sys.executable)
    program.write_bytes(shim("srun", str(python), str(Path(rota.__file__).parents[1])))
    program.chmod(0o755)
    assert subprocess.check_output([program, "-V"], text=True).startswith("slurm ")
