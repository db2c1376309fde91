"""Runs in SkyPilot's Python, and puts a request through `sky.launch`'s own dry run.

It then launches it with a stand-in for the provider, to see what that would be sent.
"""

import json
import re
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import sky
from sky import execution
from sky.backends import wheel_utils

sys.path.append(str(Path(__file__).parents[3] / "src"))

from rota.engines.cloud.messages import ErrorKind, LaunchRequest, Place
from rota.engines.cloud.worker.failures import Failed

OWNER = "0a1b2c3d"


def dry_run(cloud, order, region):
    task = sky.Task().set_resources(cloud.resources(order, region))
    with patch.object(wheel_utils, "build_sky_wheel", lambda: (Path.cwd(), "none")):  # which needs a package index
        execution.launch(task, cluster_name="dry-run", dryrun=True)
    assert order.type in Path("~/.sky/generated/dry-run.yml.tmp").expanduser().read_text()


def gcp(cloud, order, region):
    import httplib2
    from googleapiclient import discovery

    made, build = {}, discovery.build

    class Google:
        def request(self, url, method="GET", body=None, **_):
            path = url.partition("?")[0]
            if (kind := path.rpartition("/")[2]) == "bulkInsert":
                (name,) = (sent := json.loads(body))["perInstanceProperties"]
                made["instances"] = [sent["instanceProperties"] | {"name": name, "labelFingerprint": "", "zone": "a"}]
            elif kind == "setLabels":
                made["instances"][0]["labels"] = json.loads(body)["labels"]
            elif method == "POST" and kind in ("networks", "firewalls"):
                made.setdefault(kind, []).append(json.loads(body))
            if method == "DELETE":
                made["deleted"] = made.pop("instances")
            interface = {"networkIP": "10.128.0.2", "accessConfigs": [{"natIP": "192.0.2.9"}]}
            up = [each | {"status": "RUNNING", "networkInterfaces": [interface]} for each in made.get("instances", ())]
            up = [] if "status" in url and "RUNNING" not in url else up
            answers = {
                "/aggregated/instances$": {"items": {f"zones/{region}-a": {"instances": up}}},
                "/instances$": {"items": up} if method == "GET" else None,
                "/instances/[^/]+$": up[0] if up and method == "GET" else None,
                "/networks$": {"items": made.get("networks", [])} if method == "GET" else None,
                "/subnetworks$": {"items": [{"name": "s", "selfLink": "s", "network": f"networks/rota-{OWNER}"}]},
                "cloudresourcemanager": {"lifecycleState": "ACTIVE", "projectId": "lab"},
            }
            found = (answer for pattern, answer in answers.items() if answer is not None and re.search(pattern, path))
            return httplib2.Response({}), json.dumps(next(found, {"name": "op", "status": "DONE"})).encode()

    with (
        patch.object(discovery, "build", lambda name, version, **_: build(name, version, http=Google())),
        patch.object(sky.clouds.GCP, "get_project_id", lambda *_, **__: "lab"),
    ):
        (address,) = cloud.launch(order, [region])
        assert (address.host, address.private) == ("192.0.2.9", "10.128.0.2")
        assert len(cloud.terminate(order.attempt, [region])) == 1
    (machine,) = made["deleted"]
    assert "serviceAccounts" not in machine
    assert [rule["sourceRanges"] for rule in made["firewalls"]] == [order.ssh_from, ["10.128.0.0/9"]]


def azure(cloud, order, region):
    from rota.engines.cloud.worker.azure import network_template

    template = json.dumps(network_template(order.ssh_from))
    assert f'"sourceAddressPrefixes": {json.dumps(order.ssh_from)}' in template
    assert '"sourceAddressPrefix"' not in template
    assert "b24988ac" not in template  # Contributor


def runpod(cloud, order, region):
    import runpod
    from sky.provision.runpod import utils

    from rota.engines.cloud.worker import runpod as worker

    ports = [
        {"isIpPublic": True, "privatePort": 22, "publicPort": 2222, "ip": "192.0.2.9"},
        {"isIpPublic": False, "privatePort": 22, "ip": "10.0.0.2"},
    ]
    pods, sent = {"0": {"id": "0", "name": "someone-elses-head", "desiredStatus": "RUNNING"}}, {}

    def create_pod(**pod):
        sent.update(pod)
        pods["1"] = {"id": "1", "name": pod["name"], "desiredStatus": "RUNNING", "runtime": {"ports": ports}}
        return pods["1"]

    with (
        patch.object(worker, "_CREATE_POD", create_pod),
        patch.multiple(runpod, terminate_pod=pods.pop, get_gpu=lambda _: {"memoryInGb": 80}),
        patch.multiple(
            utils, _sky_get_pods=lambda: list(pods.values()), _list_pod_templates_with_container_registry=list
        ),
    ):
        (address,) = cloud.launch(order, [region])
        assert (address.host, address.port, address.user) == ("192.0.2.9", 2222, "root")
        pods["1"]["desiredStatus"] = "EXITED"
        try:
            reached = cloud.reach(order, Place(region, [], 1))
        except Failed as error:
            reached = error.failure.trouble
        assert reached is ErrorKind.GONE
        assert len(cloud.terminate(order.attempt, [region])) == 1
    assert (list(pods), sent["ports"]) == (["0"], "22/tcp")
    assert sent["docker_args"].startswith(f"bash -c '{order.boot}; ")


def main(provider, region, order):
    cloud, order = (
        import_module(f"rota.engines.cloud.worker.{provider}").make(OWNER, print),
        LaunchRequest(**json.loads(order)),
    )
    dry_run(cloud, order, region)
    {"gcp": gcp, "azure": azure, "runpod": runpod}[provider](cloud, order, region)


main(*sys.argv[1:])
