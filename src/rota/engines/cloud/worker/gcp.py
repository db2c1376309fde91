"""Google Cloud: machines with no service account, in a network of the pool's own."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from http import HTTPStatus
from typing import Any

import sky
from sky import authentication
from sky.adaptors import gcp
from sky.provision.common import ProvisionConfig
from sky.provision.gcp import config as bootstrapping

from rota.engines.cloud.messages import ATTEMPT_TAG, OWNER_TAG, Found, LaunchRequest
from rota.engines.cloud.worker.cloud import Cloud, Json

_AUTOMATIC_SUBNETS = "10.128.0.0/9"
_RUNNING = ("PROVISIONING", "STAGING", "RUNNING")

# SkyPilot has no setting for either. One makes an admin's service account. The other, in a project that uses OS Login,
# opens port 22 of its default network to the world.
bootstrapping._configure_iam_role = lambda *_: {}
authentication.setup_gcp_authentication = authentication.configure_ssh_info


class Gcp(Cloud):
    name, plain_types = "gcp", r"n2-(standard|highmem|highcpu)-"

    def machines(self, regions: Sequence[str]) -> list[Found]:
        return [
            Found(machine["labels"][ATTEMPT_TAG], zone.rpartition("-")[0], zone, machine["status"] in _RUNNING)
            for zone, machine in self._instances()
            if ATTEMPT_TAG in machine["labels"]
        ]

    def amend(self, config: ProvisionConfig, order: LaunchRequest) -> None:
        added = {"startup-script": f"#!/bin/sh\n{order.boot}\n", "enable-oslogin": "FALSE"}
        config.node_config["metadata"]["items"] += [{"key": key, "value": value} for key, value in added.items()]
        config.provider_config["vpc_name"] = f"rota-{self.owner}"

    def prepare(self, config: ProvisionConfig, order: LaunchRequest, region: str) -> ProvisionConfig:
        name, firewalls = config.provider_config["vpc_name"], self._compute.firewalls()
        self._make(self._compute.networks(), {"name": name, "autoCreateSubnetworks": True})
        rules = {
            "ssh": {"sourceRanges": order.ssh_from, "allowed": [{"IPProtocol": "tcp", "ports": ["22"]}]},
            "peers": {"sourceRanges": [_AUTOMATIC_SUBNETS], "allowed": [{"IPProtocol": "all"}]},
        }
        for suffix, rule in rules.items():
            body = {"name": f"{name}-{suffix}", "network": f"global/networks/{name}", **rule}
            if not self._make(firewalls, body) and suffix == "ssh":
                self._finish(firewalls.patch(project=self._project, firewall=body["name"], body=rule))
        return self.bootstrap(config, order, region)

    def provider_config(self, attempt: str, region: str, zone: str | None) -> Json:
        return {"project_id": self._project, "availability_zone": zone}

    @cached_property
    def _project(self) -> str:
        return str(sky.clouds.GCP.get_project_id())

    @cached_property
    def _compute(self) -> Any:
        return gcp.build("compute", "v1", credentials=None, cache_discovery=False)

    def _instances(self) -> Iterator[tuple[str, Json]]:
        instances = self._compute.instances()
        request = instances.aggregatedList(project=self._project, filter=f'labels.{OWNER_TAG} = "{self.owner}"')
        while request:
            page = request.execute(num_retries=3)
            for scope, within in page.get("items", {}).items():
                yield from ((scope.removeprefix("zones/"), each) for each in within.get("instances", ()))
            request = instances.aggregatedList_next(request, page)

    def _make(self, collection: Any, body: Json) -> bool:
        """Create a resource. Return False if it is there already."""
        try:
            self._finish(collection.insert(project=self._project, body=body))
        except gcp.http_error_exception() as error:
            if error.resp.status != HTTPStatus.CONFLICT:
                raise
            return False
        return True

    def _finish(self, request: Any) -> None:
        bootstrapping.wait_for_compute_global_operation(self._project, request.execute(num_retries=3), self._compute)


make = Gcp
