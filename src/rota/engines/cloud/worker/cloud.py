"""The operations that the SkyPilot worker takes, as far as they are the same on every cloud."""

import re
import tempfile
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import sky
from sky import catalog, check, global_user_state, provision
from sky.backends import backend_utils
from sky.catalog.common import read_catalog
from sky.provision.common import ProvisionConfig
from sky.utils import registry, yaml_utils
from sky.utils.status_lib import ClusterStatus

from rota.engines.cloud.messages import (
    ATTEMPT_TAG,
    OWNER_TAG,
    Address,
    ErrorKind,
    Failure,
    Found,
    LaunchRequest,
    Place,
    Reached,
)
from rota.engines.cloud.providers import SKYPILOT
from rota.engines.cloud.worker.failures import Failed, failure_of
from rota.model.credits import CREDIT
from rota.model.gpus import GpuRequest
from rota.model.nodes import Offer
from rota.model.units import CORE, GIB

Json = dict[str, Any]

_NOT_NVIDIA_ON_X86 = re.compile(r"tpu|inferentia|trainium|gaudi|radeon|virtex|^mi\d|^t4g$|^g[bh]\d", re.IGNORECASE)

check.get_cloud_credential_file_mounts = lambda _: {}  # or it would gather every cloud's keys, to copy to the machine


class Cloud(ABC):
    """One provider. The server calls the public methods by name, with their arguments by keyword.

    SkyPilot has `owner` as its user's id, and so ends each machine's name with it.
    """

    name: str
    plain_types: str  # a pattern for those with no GPU that run the default image

    def __init__(self, owner: str, trying: Callable[[Place], None]) -> None:
        if sky.__version__ != SKYPILOT:
            raise SystemExit(f"Rota needs SkyPilot {SKYPILOT}, and this is {sky.__version__}")
        self.owner, self._trying = owner, trying
        self._cloud = registry.CLOUD_REGISTRY.from_str(self.name)
        check.get_cached_enabled_clouds_or_refresh = lambda *_, **__: [self._cloud]  # or it would try every cloud

    def offers(self, regions: Sequence[str]) -> list[Offer]:
        """Return the cheapest price of each machine type in each of the regions, on demand and as spot."""
        wanted, cheapest = {region.lower() for region in regions}, dict[Offer, int]()
        for kind, region, cpus, memory, gpus, *prices in self._catalog():
            for spot, price in zip((False, True), prices, strict=True):
                if region.lower() in wanted and cpus > 0 and memory > 0 and price > 0:  # NaN is none of those
                    offer = Offer(kind, region, int(cpus * CORE), int(memory * GIB), gpus, spot, 0)
                    cheapest[offer] = min(round(price * CREDIT), cheapest.get(offer, round(price * CREDIT)))
        return [replace(offer, price=price) for offer, price in cheapest.items()]

    def dry_run(self, order: LaunchRequest, region: str) -> Json:
        """Return the machine as it would be asked for, by SkyPilot's dry run, which asks the cloud nothing."""
        place = next(self._places(order, [region]))
        config = self._config(order, place, dryrun=True)
        return {"price": place.price, "provider": config.provider_config, "machine": config.node_config}

    def launch(self, order: LaunchRequest, regions: Sequence[str]) -> list[Address]:
        """Launch the machines in the first place that has them."""
        failure = Failure(ErrorKind.CAPACITY, f"its catalog no longer has {order.type}")
        try:
            self.machines(regions[:1])  # bad credentials must show while there is nothing to clear up
            places, order = list(self._places(order, regions)), self._with_networks(order)
        except Exception as error:
            raise Failed(replace(failure_of(error), clean=True)) from error
        for place in places:
            self._trying(place)
            try:
                return self._provision(order, place)
            except Exception as error:
                traceback.print_exc()
                failure = failure_of(error)
                self._clear_up(order, place, failure)
            if failure.trouble is ErrorKind.CREDENTIALS:
                break
        raise Failed(replace(failure, clean=True))

    def reach(self, order: LaunchRequest, place: Place) -> Reached:
        """Start the machines that have stopped, and let in the address that the server has now."""
        if len(found := self._of(order.attempt, [place.region])) < order.count:
            raise Failed(Failure(ErrorKind.GONE, "the cloud no longer has it"))
        return Reached(self._provision(self._with_networks(order), place), not any(each.running for each in found))

    def terminate(self, attempt: str, regions: Sequence[str]) -> list[Found]:
        """Terminate an attempt's machines, and return those that there were."""
        found = self._of(attempt, regions)
        for region, zone in {(each.region, each.zone) for each in found}:
            self.remove(attempt, region, zone)
        if found and self._of(attempt, regions):
            time.sleep(3)  # a listing may lag
            if self._of(attempt, regions):
                raise RuntimeError("it is still there after it was terminated")
        return found

    def stop(self, attempt: str, regions: Sequence[str]) -> list[Found]:
        """Stop an attempt's machines, which keep their disks, and return those that there were."""
        found = self._of(attempt, regions)
        for region, zone in {(each.region, each.zone) for each in found}:
            provision.stop_instances(self.name, self.name_of(attempt), self.provider_config(attempt, region, zone))
        return found

    @abstractmethod
    def machines(self, regions: Sequence[str]) -> list[Found]:
        """List the pool's machines from the cloud itself, since SkyPilot's records miss a launch that was cut short."""

    @abstractmethod
    def amend(self, config: ProvisionConfig, order: LaunchRequest) -> None:
        """Add the watchdog to SkyPilot's template, and take away the machine's powers. This asks the cloud nothing."""

    @abstractmethod
    def prepare(self, config: ProvisionConfig, order: LaunchRequest, region: str) -> ProvisionConfig:
        """Make the network, open only to the server."""

    @abstractmethod
    def provider_config(self, attempt: str, region: str, zone: str | None) -> Json:
        """Return the part of SkyPilot's `provider` section by which it finds an attempt's machines."""

    def remove(self, attempt: str, region: str, zone: str | None) -> None:
        provision.terminate_instances(self.name, self.name_of(attempt), self.provider_config(attempt, region, zone))

    def bootstrap(self, config: ProvisionConfig, order: LaunchRequest, region: str) -> ProvisionConfig:
        return provision.bootstrap_instances(self.name, region, self.name_of(order.attempt), config)

    def name_of(self, attempt: str) -> str:
        return f"rota-{attempt}-{self.owner}"

    def tags(self, order: LaunchRequest) -> dict[str, str]:
        return {OWNER_TAG: self.owner, ATTEMPT_TAG: order.attempt}

    def resources(self, order: LaunchRequest, region: str, zone: str | None = None) -> Any:
        return sky.Resources(
            infra="/".join(filter(None, (self.name, region, zone))),
            instance_type=order.type,
            accelerators=order.gpus or None,
            use_spot=order.spot,
            disk_size=order.disk,
            image_id=order.image,
            labels=self.tags(order),
        )

    def _of(self, attempt: str, regions: Sequence[str]) -> list[Found]:
        return [each for each in self.machines(regions) if each.attempt == attempt]

    def _catalog(self) -> Iterator[tuple[str, str, float, float, GpuRequest, float, float]]:
        table = read_catalog(f"{self.name}/vms.csv", pull_frequency_hours=7)
        for row in table[table["AcceleratorName"].isna()].itertuples():
            if re.match(self.plain_types, str(row.InstanceType)):
                yield row.InstanceType, row.Region, row.vCPUs, row.MemoryGiB, GpuRequest(), row.Price, row.SpotPrice
        for model, rows in catalog.list_accelerators(clouds=self.name, all_regions=True).items():
            if _NOT_NVIDIA_ON_X86.search(model):
                continue
            for row in rows:
                if row.instance_type and row.accelerator_count >= 1:
                    gpus = GpuRequest(int(row.accelerator_count), model)
                    yield row.instance_type, row.region, row.cpu_count, row.memory, gpus, row.price, row.spot_price

    def _places(self, order: LaunchRequest, regions: Sequence[str]) -> Iterator[Place]:
        """Yield each place to try, with its price. Spot prices differ between zones."""
        for region in regions:
            (wanted := self.resources(order, region)).validate()
            for zones in self._cloud.zones_provision_loop(
                region=region,
                num_nodes=order.count,
                instance_type=order.type,
                accelerators=wanted.accelerators,
                use_spot=order.spot,
            ):
                names = [zone.name for zone in zones or ()]
                priced = self.resources(order, region, names[0]) if len(names) == 1 else wanted
                yield Place(region, names, priced.get_cost(3600))

    def _config(self, order: LaunchRequest, place: Place, dryrun: bool = False) -> ProvisionConfig:
        (wanted := self.resources(order, place.region)).validate()
        path = backend_utils.write_cluster_config(
            wanted,
            order.count,
            f"{self.name}-ray.yml.j2",
            f"rota-{order.attempt}",
            local_wheel_path=Path(tempfile.mkdtemp()),  # of its runtime, which is never installed
            wheel_hash="none",
            region=sky.clouds.Region(place.region),
            zones=[sky.clouds.Zone(name) for name in place.zones] or None,
            dryrun=dryrun,
            keep_launch_fields_in_existing_config=False,
        )["ray"]
        whole = yaml_utils.read_yaml(path) if dryrun else global_user_state.get_cluster_yaml_dict(path)
        global_user_state.remove_cluster_yaml(f"rota-{order.attempt}")
        assert whole["cluster_name"] == self.name_of(order.attempt)
        machine = whole["available_node_types"][whole["head_node_type"]]["node_config"]
        config = ProvisionConfig(whole["provider"], whole["auth"], {}, machine, order.count, {}, True, None)
        self.amend(config, order)
        return config

    def _provision(self, order: LaunchRequest, place: Place) -> list[Address]:
        name, region = self.name_of(order.attempt), place.region
        config = self.prepare(self._config(order, place), order, region)
        provision.run_instances(self.name, region, f"rota-{order.attempt}", name, config=config)
        self._wait_until_up(name, region)
        found = provision.get_cluster_info(self.name, region, name, provider_config=config.provider_config)
        machines, user = [found.get_head_instance(), *found.get_worker_instances()], config.authentication_config
        if len(machines) != order.count or not all(machines):
            raise RuntimeError("not all of its machines came up")
        return [Address(it.get_feasible_ip(), it.ssh_port, user["ssh_user"], it.internal_ip) for it in machines]

    def _wait_until_up(self, name: str, region: str) -> None:
        """Wait for the machines, with retries, since EC2 may not list a new one at once."""
        for _ in range(5):
            with suppress(RuntimeError):
                provision.wait_instances(self.name, region, name, state=ClusterStatus.UP)
                return
            time.sleep(2)

    def _clear_up(self, order: LaunchRequest, place: Place, failure: Failure) -> None:
        try:
            self.terminate(order.attempt, [place.region])
        except Exception as error:
            raise Failed(failure) from error

    def _with_networks(self, order: LaunchRequest) -> LaunchRequest:
        """If `ssh_from` is a URL, replace it with this server's address as that URL tells it."""
        if not (order.ssh_from and "://" in (url := order.ssh_from[0])):
            return order
        try:
            with urlopen(url, timeout=30) as answer:
                return replace(order, ssh_from=[f"{IPv4Address(answer.read(100).decode().strip())}/32"])
        except (OSError, ValueError) as error:
            words = f"{url} did not tell this server's address ({error}). Give it with ssh-from=ADDRESS"
            raise Failed(Failure(ErrorKind.OTHER, words)) from None


def with_boot_command(cloud_config: str, command: str) -> str:
    """Add a command to a cloud-init config's `bootcmd`, which runs early in every boot."""
    settings = yaml_utils.safe_load(cloud_config)
    settings["bootcmd"] = [command, *settings.get("bootcmd", ())]
    return f"#cloud-config\n{yaml_utils.dump_yaml_str(settings)}"
