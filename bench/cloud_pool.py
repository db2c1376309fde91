"""What Rota adds to SkyPilot's own launch and teardown, and what an idle cloud pool costs. Prints a Markdown table.

    sudo ROTA_TEST_SKYPILOT=... ROTA_TEST_SLURM=... ROTA_TEST_SUDO=... .venv/bin/python bench/cloud_pool.py

Both sides use moto as AWS, in a network namespace with no route out. SkyPilot's side is only its provisioner, up to the
first login: `sky launch` would go on to install Ray. It exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from bench.commands import hardware
from tests.support.clouds import CloudLab, MockAws

MOST_ADDED = 1.1

BARE = """
import pathlib, sys, tempfile
import boto3, sky
from sky import check, global_user_state, provision
from sky.backends import backend_utils
from sky.provision import provisioner
from sky.utils.resources_utils import ClusterName

aws, region, name = sky.AWS(), sky.clouds.Region("us-east-1"), ClusterName("bare", "bare-0")
check.get_cached_enabled_clouds_or_refresh = lambda *_, **__: [aws]
if sys.argv[1] == "prepare":
    iam = boto3.client("iam")
    iam.create_role(RoleName="skypilot-v1", AssumeRolePolicyDocument="{}")
    iam.create_instance_profile(InstanceProfileName="skypilot-v1")
    iam.add_role_to_instance_profile(InstanceProfileName="skypilot-v1", RoleName="skypilot-v1")
elif sys.argv[1] == "launch":
    (wanted := sky.Resources(infra="aws/us-east-1", instance_type="m6i.2xlarge")).validate()
    zones = next(aws.zones_provision_loop(region=region.name, num_nodes=1, instance_type=wanted.instance_type))
    scratch = tempfile.mkdtemp()
    path = backend_utils.write_cluster_config(
        wanted, 1, "aws-ray.yml.j2", "bare", pathlib.Path(scratch), "none", region, zones
    )["ray"]
    provisioner.bulk_provision(aws, region, zones, name, 1, path, False, scratch)
    found = provision.get_cluster_info("aws", region.name, name.name_on_cloud, provider_config={})
    provisioner.wait_for_ssh(found, backend_utils.ssh_credential_from_yaml(path))
else:
    path = backend_utils._get_yaml_path_from_cluster_name("bare")
    provisioner.teardown_cluster("aws", name, True, global_user_state.get_cluster_yaml_dict(path)["provider"])
"""


def bare(lab: CloudLab, *steps: str) -> float:
    home = lab.home / "pools/aws/aws/skypilot"
    began = time.monotonic()
    for step in steps:
        own = {"HOME": home, "TMPDIR": home, "SKYPILOT_USER_ID": "0", "PATH": f"{lab.aws.python.parent}:/usr/bin"}
        lab.execute(lab.aws.python, "-Ic", BARE, step, env=own)
    return time.monotonic() - began


def through_rota(lab: CloudLab) -> float:
    began = time.monotonic()
    lab("wait", lab.submit("--pool", "aws", "--", "true"))
    return time.monotonic() - began


def at_rest(lab: CloudLab) -> tuple[int, int]:
    """Return a new server's memory use, and its processes."""
    lab("server", "stop")
    lab("server", "start")
    time.sleep(1)
    processes = [server := psutil.Process(lab.pid), *server.children(recursive=True)]
    return sum(each.memory_info().rss for each in processes), len(processes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch, MockAws(Path(scratch, "aws")) as aws:
        for folder in (folders := [Path(scratch, name) for name in ("home", "work")]):
            folder.mkdir()
        lab = CloudLab(*folders, aws)
        try:
            without = at_rest(lab)
            lab.add_pool()
            idle = at_rest(lab)
            bare(lab, "prepare")
            pairs = [(bare(lab, "launch", "teardown"), through_rota(lab)) for _ in range(rounds)]
            assert not aws.instances()
        finally:
            lab.close()
    alone, with_rota = map(statistics.median, zip(*pairs, strict=True))
    rows = [
        ("Launch, run `true` and tear down", f"{with_rota:.1f} s", f"{alone:.1f} s", with_rota / alone, MOST_ADDED),
        ("Memory, with an idle pool", f"{idle[0] >> 20} MiB", f"{without[0] >> 20} MiB", idle[0] / without[0], 1.05),
        ("Processes, with an idle pool", idle[1], without[1], idle[1] / without[1], 1),
    ]
    print(f"{hardware()}\n\n| Measure | Rota | SkyPilot alone, or no pool | Ratio | Target |\n|---|---|---|---|---|")
    for name, ours, theirs, ratio, target in rows:
        print(f"| {name} | {ours} | {theirs} | {ratio:.2f} | {target:.2f} at most |")
    return int(any(ratio > target for *_, ratio, target in rows))


if __name__ == "__main__":
    sys.exit(main())
