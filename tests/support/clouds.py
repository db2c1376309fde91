"""Real SkyPilot and a mock of AWS, in a network namespace that has only a loopback device. Needs root."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.lab import Lab, until

ENVIRONMENT = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:5000",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "AZURE_CORE_COLLECT_TELEMETRY": "0",
}
SERVER = "192.0.2.7"  # given as --ssh-from, so that no pool looks up its own public address

_VMS = "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region"
_IMAGES = "Tag,Region,OS,OSVersion,ImageId,CreationDate"
_QUOTAS = "SpotInstanceCode,OnDemandInstanceCode"
_ZONES = {"us-east-1": "use1-az6", "us-west-2": "usw2-az2"}
_AWS_IMAGES = ("custom-cpu-ubuntu", "custom-gpu-ubuntu", "custom-gpu-ubuntu-cuda13")
_GCP_IMAGES = ("custom-cpu-ubuntu-2204", "custom-gpu-ubuntu-2204", "custom-gpu-ubuntu-2204-cuda13")
_AZURE_IMAGES = ("custom-cpu-ubuntu-v2", "custom-gpu-ubuntu-v2", "custom-gpu-ubuntu-v2-cuda13")


def _gpus(name, count, cpus, memory):
    about = {"Gpus": [{"Name": name, "Manufacturer": "NVIDIA", "Count": count, "MemoryInfo": {"SizeInMiB": 40960}}]}
    return f'{name},{count},{cpus},{memory},"{about}"'


def _on_aws(kind, hardware, price, spot, region="us-east-1"):
    return f"{kind},{hardware},{price},{spot},{region},{_ZONES[region]},x86_64,,False,,"


# SkyPilot's catalog of instance types. The prices are made up.
CATALOG = {
    "common/accelerators.csv": ["AcceleratorName,Clouds", *(f"{it},\"['AWS']\"" for it in ("A100", "A10G", "H100"))],
    "common/metadata.csv": ["GPU,MemoryGB,Manufacturer", "A100,40,NVIDIA"],
    "aws/vms.csv": [
        f"{_VMS},AvailabilityZone,Arch,LocalDiskType,NVMeSupported,LocalDiskSize,LocalDiskCount",
        _on_aws("p5.48xlarge", _gpus("H100", 8, 192, 2048), 54, 18),
        _on_aws("p5.48xlarge", _gpus("H100", 8, 192, 2048), 72, "", "us-west-2"),
        _on_aws("g5.xlarge", _gpus("A10G", 1, 4, 16), 1.2, 0.45),
        _on_aws("m6i.2xlarge", ",,8,32,", 0.36, 0.18),
        _on_aws("m7g.2xlarge", ",,8,32,", 0.3, 0.1),
    ],
    "aws/images.csv": [
        _IMAGES,
        *(f"skypilot:{tag},{region},ubuntu,22.04,ami-12c6146b,20250101" for tag in _AWS_IMAGES for region in _ZONES),
    ],
    "aws/instance_quota_mapping.csv": [f"InstanceType,{_QUOTAS}"],
    "gcp/vms.csv": [
        f"{_VMS},AvailabilityZone",
        "a2-highgpu-8g,,,96,680,,6,2,us-central1,us-central1-a",
        "n2-standard-8,,,8,32,,0.4,0.1,us-central1,us-central1-a",
        f",{_gpus('A100', 8, '', '')},24,9,us-central1,us-central1-a",
    ],
    "gcp/images.csv": [_IMAGES, *(f"skypilot:{it},,ubuntu,22.04,projects/x/global/images/y,1" for it in _GCP_IMAGES)],
    "gcp/accelerator_quota_mapping.csv": [f"AcceleratorName,{_QUOTAS}"],
    "azure/vms.csv": [
        f"{_VMS},Generation",
        f"Standard_ND96asr_v4,{_gpus('A100', 8, 96, 900)},27,8,eastus,V2",
        "Standard_D8s_v5,,,8,32,,0.4,0.1,eastus,V2",
    ],
    "azure/images.csv": [_IMAGES, *(f"skypilot:{tag},,ubuntu,22.04,a:b:c:latest,1" for tag in _AZURE_IMAGES)],
    "runpod/vms.csv": [
        f"{_VMS},AvailabilityZone",
        f"8x_A100-80GB_SECURE,{_gpus('A100-80GB', 8, 64, 640)},13,6,US,US-KS-2",
    ],
}


def write_catalog(skypilot_home):
    """Write CATALOG where SkyPilot reads it. SkyPilot does not download a catalog over one that has been edited."""
    for name, rows in CATALOG.items():
        (path := skypilot_home / ".sky/catalogs/v8" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join([*rows, ""]))


def skypilot_python():
    python = Path(os.environ.get("ROTA_TEST_SKYPILOT", "/nonexistent"), "bin/python")
    if os.geteuid() != 0 or not python.exists():
        pytest.skip("needs root, and an environment with SkyPilot and moto in ROTA_TEST_SKYPILOT")
    return python


class MockAws:
    """A running mock of AWS, as a context manager. Files in `folder` steer it, as mock_aws.py describes."""

    def __init__(self, folder):
        self.folder, self.python = folder, skypilot_python()
        unpacked = [os.environ.get(name) for name in ("ROTA_TEST_SLURM", "ROTA_TEST_SUDO")]
        if not all(unpacked):
            pytest.skip("needs sshd unpacked under ROTA_TEST_SLURM, and sudo under ROTA_TEST_SUDO")
        self._layers = ":".join(f"{each}/usr" for each in unpacked)

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        # The first process lives as long as its input is open. When it ends, the kernel ends all the others.
        first = 'ip link set lo up; "$@" </dev/null & exec >&-; cat >/dev/null'
        program = [self.python, "-I", Path(__file__).with_name("mock_aws.py"), self.folder, self._layers]
        self._namespaces = subprocess.Popen(
            ["unshare", "--net", "--pid", "--mount-proc", "--fork", "sh", "-c", first, "sh", *program],
            env={"PATH": "/usr/sbin:/usr/bin", **ENVIRONMENT},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = until(psutil.Process(self._namespaces.pid).children)[0].pid
        self._client = subprocess.Popen(
            self.inside(sys.executable, "-c", _CLIENT),
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._namespaces.stdout.readline() == b"ready\n"
        return self

    def __exit__(self, *_):
        self._client.communicate()
        self._namespaces.communicate()

    def inside(self, *command):
        """Return the command line that runs `command` in the mock's network namespace."""
        return ["nsenter", f"--target={self.pid}", "--net", *command]

    def ec2(self, call, region="us-east-1", **arguments):
        print(json.dumps([region, call, arguments]), file=self._client.stdin, flush=True)
        return json.loads(self._client.stdout.readline())

    def instances(self, states=("pending", "running", "stopping", "stopped")):
        """Return the instances in these states, each with its tags as a dict."""
        found = (each for region in _ZONES for each in self.ec2("describe_instances", region)["Reservations"])
        return [
            each | {"Tags": {tag["Key"]: tag["Value"] for tag in each.get("Tags", ())}}
            for reservation in found
            for each in reservation["Instances"]
            if each["State"]["Name"] in states
        ]

    def disk(self, instance):
        return self.folder / "disks" / instance["InstanceId"]


_CLIENT = """
import boto3, functools, json, sys
client = functools.cache(lambda region: boto3.client("ec2", region))
for region, call, arguments in map(json.loads, sys.stdin):
    print(json.dumps(getattr(client(region), call)(**arguments), default=str), flush=True)
"""


class CloudLab(Lab):
    """A Lab whose commands and server run in the mock's network namespace, where nothing else can be reached."""

    fork_server = None

    def __init__(self, home, folder, aws):
        super().__init__(home, folder)
        self.aws = aws
        inherited = {name: value for name, value in self.env.items() if not name.lower().endswith("_proxy")}
        self.env = inherited | ENVIRONMENT | {"HOME": str(home.parent)}

    def popen(self, *command, **options):
        return super().popen(*self.aws.inside(*command), **options)

    def execute(self, *command, timeout=400, **options):
        """Run a program with a longer timeout, because SkyPilot is slow to load on a busy machine."""
        return super().execute(*command, timeout=timeout, **options)

    def add_pool(self, *settings, name="aws", budget=500, **options):
        write_catalog(self.home / "pools" / name / "aws" / "skypilot")
        flags = ["--provider", "aws", "--budget", budget, "--python", self.aws.python, "--ssh-from", SERVER]
        return self("pool", "add", name, "--engine", "cloud", *flags, *settings, **options)
