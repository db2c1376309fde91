"""The console's job form, for a pool on a real Slurm."""

from tests.support.console import ConsoleClient


def test_an_option_that_slurm_obeys_is_said_to_be_ignored_only_elsewhere(alice):
    console, job = ConsoleClient.of(alice), {"script": "#SBATCH --nice=5\ntrue", "folder": str(alice.folder)}
    for path in ("/new/job/estimate", "/new/job"):
        for pool in ("local", "hpc"):
            sent = job | {"pool": pool, "memory": "100M"}
            said = console.do(path, sent) if path == "/new/job" else console.send_form(path, sent).text
            assert ("--nice is ignored" in said) == (pool == "local")
