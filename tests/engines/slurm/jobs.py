"""What the tests of a Slurm pool share."""

from tests.support.lab import until


def slurm_jobs(slurm, name, *fields):
    """Slurm's own record of the jobs of that name, past ones too."""
    listed = slurm("squeue", "--noheader", "--states=all", f"--name={name}", f"--format={'|'.join(fields or ['%i'])}")
    return listed.stdout.splitlines()


def intercept(slurm, name, script):
    """Puts `script` in the way of one of Slurm's commands. Connections that are made afterwards find it."""
    program = slurm.ssh.bin / name
    program.write_text(f'#!/bin/bash\nreal() {{ /usr/bin/{name} "$@"; }}\n{script}\n')
    program.chmod(0o755)


def reason_has(caller, run, words):
    """The run, once its reason has those words."""
    return until(lambda: words in (shown := caller.show(run))["reason"] and shown)


def add_pool(caller, *settings, name="hpc", **options):
    return caller("pool", "add", name, "--engine", "slurm", "poll=3s", *settings, **options)
