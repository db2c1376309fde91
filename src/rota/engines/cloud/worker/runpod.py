"""Runpod: machines are pods, which have no tags and so are known by their names."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import runpod
from sky import authentication
from sky.provision.common import ProvisionConfig
from sky.provision.runpod import utils
from sky.provision.runpod.api import commands

from rota.engines.cloud.messages import ErrorKind, Failure, Found, LaunchRequest, Place, Reached
from rota.engines.cloud.worker.cloud import Cloud, Json
from rota.engines.cloud.worker.failures import Failed

_SHELL = "bash -c '"  # as SkyPilot begins a pod's command
_CREATE_POD, _CREATE_SPOT_POD = runpod.create_pod, commands.create_spot_pod

# It would add the pool's key to the account, and so to every pod that anyone starts there.
authentication.setup_runpod_authentication = authentication.configure_ssh_info


class Runpod(Cloud):
    name, plain_types = "runpod", r"cpu"

    def machines(self, regions: Sequence[str]) -> list[Found]:
        return [
            Found(ours[1], regions[0], None, pod["status"] != "EXITED")
            for pod in utils.list_instances().values()
            if (ours := re.fullmatch(self.name_of(r"(\d+-\d+)") + "-head", pod["name"] or ""))
        ]

    def reach(self, order: LaunchRequest, place: Place) -> Reached:
        """Treat a pod that has exited, as an outbid one has, as gone.

        SkyPilot would not start it, but rent an empty one beside it.
        """
        if not any(each.running for each in self._of(order.attempt, [place.region])):
            raise Failed(Failure(ErrorKind.GONE, "its pod has exited"))
        return super().reach(order, place)

    def amend(self, config: ProvisionConfig, order: LaunchRequest) -> None:
        """Change a pod's command and ports on their way to Runpod, since they are not in the template."""

        def amended(create: Callable[..., Any]) -> Callable[..., Any]:
            def create_pod(*, docker_args: str, **pod: object) -> Any:
                assert docker_args.startswith(_SHELL)
                command = f"{_SHELL}{order.boot}; {docker_args.removeprefix(_SHELL)}"
                return create(**pod | {"docker_args": command, "ports": "22/tcp"})

            return create_pod

        runpod.create_pod, commands.create_spot_pod = amended(_CREATE_POD), amended(_CREATE_SPOT_POD)

    def prepare(self, config: ProvisionConfig, order: LaunchRequest, region: str) -> ProvisionConfig:
        return self.bootstrap(config, order, region)

    def provider_config(self, attempt: str, region: str, zone: str | None) -> Json:
        return {}


make = Runpod
