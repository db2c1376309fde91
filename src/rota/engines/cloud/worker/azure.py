"""Azure: an attempt is a resource group. Its machines may switch each other off, and do nothing else."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sky.adaptors import azure
from sky.provision import constants
from sky.provision.azure import config as bootstrapping
from sky.provision.common import ProvisionConfig

from rota.engines.cloud.messages import ATTEMPT_TAG, OWNER_TAG, Found, LaunchRequest
from rota.engines.cloud.worker.cloud import Cloud, Json, with_boot_command

# Desktop Virtualization Power On Off Contributor: the narrowest built-in role that can deallocate a machine.
_POWER_ROLE = "40c5ff49-9181-41f8-ae61-143b0e78555e"
_SUBNET = "10.1.0.0/16"


class Azure(Cloud):
    name, plain_types = "azure", r"Standard_[DEF]\d+s_v[2-5]$"

    def machines(self, regions: Sequence[str]) -> list[Found]:
        return [each for group in self._groups() for each in self._within(group)]

    def terminate(self, attempt: str, regions: Sequence[str]) -> list[Found]:
        """Delete the attempt's resource groups. A launch that made no machine has still made a group."""
        groups = [group for group in self._groups() if group.tags[ATTEMPT_TAG] == attempt]
        found = [each for group in groups for each in self._within(group)]
        for group in groups:
            self.remove(attempt, group.location, None)
        return found

    def amend(self, config: ProvisionConfig, order: LaunchRequest) -> None:
        arm = config.node_config["azure_arm_parameters"]
        arm["cloudInitSetupCommands"] = with_boot_command(arm["cloudInitSetupCommands"], order.boot)
        config.provider_config["tags"] = self.tags(order)

    def prepare(self, config: ProvisionConfig, order: LaunchRequest, region: str) -> ProvisionConfig:
        """Deploy Rota's network first. SkyPilot takes a deployment that is there already in place of its own."""
        group, client = config.provider_config["resource_group"], self._client("resource")
        cluster, firewall = bootstrapping.get_cluster_id_and_nsg_name(group, self.name_of(order.attempt))
        values = {"subnet": _SUBNET, "clusterId": cluster, "nsgName": firewall, "location": region}
        parameters = {name: {"value": value} for name, value in values.items()}
        deployment = {"mode": "Incremental", "template": network_template(order.ssh_from), "parameters": parameters}
        client.resource_groups.create_or_update(group, {"location": region, "tags": self.tags(order)})
        client.deployments.begin_create_or_update(group, constants.DEPLOYMENT_NAME, {"properties": deployment}).result()
        return self.bootstrap(config, order, region)

    def provider_config(self, attempt: str, region: str, zone: str | None) -> Json:
        return {"subscription_id": azure.get_subscription_id(), "resource_group": f"{self.name_of(attempt)}-{region}"}

    def _client(self, name: str) -> Any:
        return azure.get_client(name, azure.get_subscription_id())

    def _groups(self) -> Iterator[Any]:
        ours = f"tagName eq '{OWNER_TAG}' and tagValue eq '{self.owner}'"
        groups = self._client("resource").resource_groups
        for group in (groups.get(each.name) for each in groups.list(filter=ours)):  # a filtered list may lack tags
            if group.properties.provisioning_state != "Deleting" and ATTEMPT_TAG in group.tags:
                yield group

    def _within(self, group: Any) -> Iterator[Found]:
        machines = self._client("compute").virtual_machines
        for machine in machines.list(group.name):
            codes = {status.code for status in machines.instance_view(group.name, machine.name).statuses}
            off = any(code.startswith("PowerState/deallocat") for code in codes)
            yield Found(group.tags[ATTEMPT_TAG], group.location, None, not off)


def network_template(networks: Sequence[str]) -> Json:
    """Return SkyPilot's network template, narrowed. Its own opens port 22 to all, and makes a machine a Contributor."""
    template: Json = json.loads(Path(bootstrapping.__file__).with_name("azure-config-template.json").read_text())
    template["variables"]["contributor"] = (
        f"[subscriptionResourceId('Microsoft.Authorization/roleDefinitions', '{_POWER_ROLE}')]"
    )
    (firewall,) = (each for each in template["resources"] if each["type"].endswith("/networkSecurityGroups"))
    (rule,) = firewall["properties"]["securityRules"]
    del rule["properties"]["sourceAddressPrefix"]
    rule["properties"]["sourceAddressPrefixes"] = list(networks)
    return template


make = Azure
