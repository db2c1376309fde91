"""AWS: machines with no instance profile, in a security group of the pool's own in the default VPC."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from botocore.exceptions import ClientError
from sky.adaptors import aws
from sky.provision.common import ProvisionConfig

from rota.engines.cloud.messages import ATTEMPT_TAG, OWNER_TAG, Found, LaunchRequest
from rota.engines.cloud.worker.cloud import Cloud, Json, with_boot_command

_NOT_TERMINATED = ["pending", "running", "stopping", "stopped"]


class Aws(Cloud):
    name, plain_types = "aws", r"[mcr][5-7][ia]?\."

    def machines(self, regions: Sequence[str]) -> list[Found]:
        ours = _filters({f"tag:{OWNER_TAG}": [self.owner], "instance-state-name": _NOT_TERMINATED})
        return [
            Found(tag["Value"], region, None, machine.state["Name"] in ("pending", "running"))
            for region in regions
            for machine in aws.resource("ec2", region_name=region).instances.filter(Filters=ours)
            for tag in machine.tags
            if tag["Key"] == ATTEMPT_TAG
        ]

    def amend(self, config: ProvisionConfig, order: LaunchRequest) -> None:
        machine = config.node_config
        machine["UserData"] = with_boot_command(machine["UserData"], order.boot)
        config.provider_config["security_group"] = self._group

    def prepare(self, config: ProvisionConfig, order: LaunchRequest, region: str) -> ProvisionConfig:
        config.node_config["SecurityGroupIds"] = [self._secure(aws.client("ec2", region_name=region), order.ssh_from)]
        config.node_config["IamInstanceProfile"] = {}  # or SkyPilot makes a role with all of EC2 and S3
        config = self.bootstrap(config, order, region)
        del config.node_config["IamInstanceProfile"]
        return config

    def provider_config(self, attempt: str, region: str, zone: str | None) -> Json:
        return {"region": region, "security_group": self._group}

    def remove(self, attempt: str, region: str, zone: str | None) -> None:
        """Terminate the machines by the same tags that they were found by."""
        tags = _filters({f"tag:{OWNER_TAG}": [self.owner], f"tag:{ATTEMPT_TAG}": [attempt]})
        aws.resource("ec2", region_name=region).instances.filter(Filters=tags).terminate()

    @property
    def _group(self) -> Json:
        return {"GroupName": f"rota-{self.owner}", "ManagedBySkyPilot": False}

    def _secure(self, ec2: Any, networks: Sequence[str]) -> str:
        """Open the pool's security group to its members and to SSH from `networks` alone, and return its id.

        Another launch may be doing the same.
        """
        group = self._find_group(ec2)
        ours = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group["GroupId"]}]}
        admitted = {each["CidrIp"] for rule in group["IpPermissions"] for each in rule["IpRanges"]}
        joined = any(rule["UserIdGroupPairs"] for rule in group["IpPermissions"])
        for rule in (*([] if joined else [ours]), *map(_ssh_from, set(networks) - admitted)):
            _unless_done(ec2.authorize_security_group_ingress, GroupId=group["GroupId"], IpPermissions=[rule])
        for rule in map(_ssh_from, admitted - set(networks)):
            _unless_done(ec2.revoke_security_group_ingress, GroupId=group["GroupId"], IpPermissions=[rule])
        return str(group["GroupId"])

    def _find_group(self, ec2: Any) -> Any:
        name = self._group["GroupName"]
        with suppress(IndexError):
            return ec2.describe_security_groups(Filters=_filters({"group-name": [name]}))["SecurityGroups"][0]
        _unless_done(ec2.create_security_group, GroupName=name, Description="Machines of a Rota pool")
        ec2.get_waiter("security_group_exists").wait(GroupNames=[name])
        return ec2.describe_security_groups(GroupNames=[name])["SecurityGroups"][0]


def _filters(values: dict[str, list[str]]) -> list[Json]:
    return [{"Name": name, "Values": each} for name, each in values.items()]


def _ssh_from(network: str) -> Json:
    return {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": network}]}


def _unless_done(call: Any, **arguments: object) -> None:
    try:
        call(**arguments)
    except ClientError as error:
        if not error.response["Error"]["Code"].endswith((".Duplicate", "Permission.NotFound")):
            raise


make = Aws
