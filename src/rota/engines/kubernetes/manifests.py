"""The manifest of the pod for one node of an attempt.

A pod starts with no job in it. The server sends the job to the pod agent, through a forwarded port.
"""

import inspect
import json
import math
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

from rota.engines.kubernetes.api import Json
from rota.engines.kubernetes.capacity import devices, nvidia_devices
from rota.engines.kubernetes.folders import Folders
from rota.engines.kubernetes.objects import ATTEMPT, JOB, LENDER, OWNER, Amounts, Limits, Policy
from rota.engines.kubernetes.settings import Settings
from rota.engines.protocol import Launch
from rota.model.nodes import Share
from rota.model.pools import Toleration, accelerator_tolerations
from rota.model.runs import AttemptId
from rota.model.storage.registries import Login, docker_config, repository_of
from rota.model.units import CORE, MIB, whole_cores
from rota.node.pods import AGENT_PORT, HOSTS, PROBE_PORT, PYTHON, TOP, ZIPAPP, boot, lending

NO_PYTHON = 86  # an exit status
ADDRESS = "ROTA_POD_IP"

_FOR_ROTA = 96 * MIB  # beyond the job's memory, so that the supervisor sees a job pass that before the kernel acts
_TO_SEND_THE_REST = 30  # beyond the job's grace period, when its pod is evicted
# Runs its first argument as Python. Some distributions' smallest Python lacks modules that the supervisor needs.
_WITH_PYTHON = f"""
python=$(command -v {PYTHON} || command -v python3) || exit {NO_PYTHON}
exec "$python" -ISc '
import sys
try:
    assert sys.version_info >= (3, 8)
    import _ctypes, zlib
except (AssertionError, ImportError):
    sys.exit({NO_PYTHON})
exec(sys.argv.pop(1))' "$@"
"""
_NOT_EVICTED = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
_NO_CARDS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}  # CUDA's images ask for all
_OWN_VOLUME = {"name": "rota", "mountPath": TOP}


class PodOptions(NamedTuple):
    """What a pod's manifest depends on, beside its launch and its pool's settings."""

    policy: Policy
    python_from: str | None  # the image that lends its Python, where the job's has none
    strict_groups: bool
    rdma: Amounts


def pod_name(owner: str, attempt: AttemptId, rank: int) -> str:
    return f"rota-{attempt.run}-{attempt.number}-{rank}-{owner}"


def secret_name(owner: str, attempt: AttemptId) -> str:
    return f"rota-{attempt.run}-{attempt.number}-{owner}"


def pull_secret(owner: str, attempt: AttemptId, login: Login) -> Json:
    """Return the manifest of the secret with which an attempt's image is pulled. Only kubelets are given it."""
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "kubernetes.io/dockerconfigjson",
        "metadata": {"name": secret_name(owner, attempt), "labels": _labels(owner, attempt)},
        "stringData": {".dockerconfigjson": json.dumps(docker_config(login))},
    }


def host_name(node: str) -> str:
    return node.partition(".")[0][:63].rstrip("-")


def pod_for(launch: Launch, rank: int, settings: Settings, owner: str, options: PodOptions) -> Json:
    """Return the manifest of one pod."""
    share, account = launch.shares[rank], launch.account
    policy, python_from, strict_groups, rdma = options
    container = partial(_container, share=share, limits=policy.limits)
    pulling: Json = {"imagePullPolicy": "Always"} if _may_be_private(launch) else {}
    own_secrets = [secret_name(owner, launch.attempt)] if launch.image_login else []
    volumes, mounts = _storage(launch, folders := Folders(launch, settings, owner))
    first = [_running(lending, PYTHON) | container(LENDER, python_from)] if python_from else []
    if len(launch.shares) > 1:
        # The peers' addresses are known only later, and the kubelet's own hosts file is root's.
        command = ["/bin/sh", "-c", f": >{HOSTS}"]
        first.append(container("hosts", launch.grant.image) | pulling | {"command": command})
        mounts.append({"name": "rota", "mountPath": "/etc/hosts", "subPath": HOSTS.removeprefix(f"{TOP}/")})
    job = _running(boot, AGENT_PORT, ZIPAPP, PYTHON, settings.lost_after) | container(JOB, launch.grant.image) | pulling
    job["volumeMounts"] += mounts
    job["resources"]["limits"].update(rdma)
    job["env"].append({"name": ADDRESS, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
    job["readinessProbe"] = {"tcpSocket": {"port": PROBE_PORT}, "periodSeconds": max(settings.lost_after // 12, 1)}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": pod_name(owner, launch.attempt, rank),
            "labels": _labels(owner, launch.attempt),
            "annotations": {**_NOT_EVICTED, "rota/user": account.name},
        },
        "spec": {
            **_placement(launch, share, settings),
            "initContainers": first,
            "containers": [job],
            "volumes": volumes,
            "hostname": host_name(share.node),
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": math.ceil(launch.grace) + _TO_SEND_THE_REST,
            "securityContext": {
                "runAsUser": account.uid,
                "runAsGroup": account.gid,
                "runAsNonRoot": account.uid != 0,
                "supplementalGroups": list(account.groups),
                **({"supplementalGroupsPolicy": "Strict"} if strict_groups else {}),
                **folders.security,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "serviceAccountName": settings.service_account,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "runtimeClassName": settings.runtime_class or (policy.gpu_runtime_class if nvidia_devices(share) else None),
            "imagePullSecrets": [{"name": name} for name in (*own_secrets, *settings.pull_secrets)],
        },
    }


def _labels(owner: str, attempt: AttemptId) -> Json:
    return {"app.kubernetes.io/managed-by": "rota", OWNER: owner, ATTEMPT: str(attempt)}


def _may_be_private(launch: Launch) -> bool:
    """Return whether the kubelet must ask the registry, and not just use the node's copy of the image.

    A name that is of no repository could be the id of any image on the node.
    """
    repository = repository_of(launch.grant.image or "")
    return not repository or repository in launch.logins


def _running(module: ModuleType, *arguments: object) -> Json:
    return {"command": ["/bin/sh", "-c", _WITH_PYTHON, "rota", _source(module), *map(str, arguments)]}


@cache
def _source(module: ModuleType) -> str:
    return inspect.getsource(module)


def _container(name: str, image: str | None, share: Share, limits: Limits) -> Json:
    """Return a container's spec. Init containers run before the job's, so their requests add nothing to the pod's."""
    millicpus = limits.limit("cpu", share.millicpus, whole_cores(share.millicpus) * CORE)
    memory = limits.limit("memory", share.memory, share.memory + _FOR_ROTA)
    given = devices(share) if name == JOB else Amounts()
    has_cards = any(resource.startswith("nvidia.com/") for resource in given)
    return {
        "name": name,
        "image": image,
        "env": [] if has_cards else [_NO_CARDS],
        "resources": {
            "requests": {"cpu": f"{share.millicpus}m", "memory": share.memory},
            "limits": {"cpu": f"{millicpus}m", "memory": memory, **given},
        },
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [_OWN_VOLUME],
    }


def _storage(launch: Launch, folders: Folders) -> tuple[list[Json], list[Json]]:
    """Return the pod's volumes, and the mounts of the job's container."""
    shm = {"medium": "Memory", "sizeLimit": launch.grant.shape.memory}
    volumes: list[Json] = [{"name": "rota", "emptyDir": {}}, {"name": "shm", "emptyDir": shm}]
    mounts: list[Json] = [{"name": "shm", "mountPath": "/dev/shm"}]
    return volumes + folders.volumes, mounts + folders.mounts


def _placement(launch: Launch, share: Share, settings: Settings) -> Json:
    """Return the fields that steer the scheduler to the planned node.

    A pod that was given its `nodeName` would bypass the scheduler, and could take what that has promised to another.
    """
    choice, shape = launch.grant.choice, settings.shape_of(share.node)
    # The nodes of a shape may come with the taint for their accelerators, though the shape does not name it.
    usual = accelerator_tolerations(launch.grant.shape.gpus.resource) if shape and share.slots else ()
    placement: Json = {
        "nodeSelector": dict((*choice.selector, *(shape.labels if shape else ()))),
        "tolerations": list(map(_toleration, dict.fromkeys([*choice.tolerations, *usual]))),
    }
    if not shape:
        terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [share.node]}]}]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        placement["affinity"] = {"nodeAffinity": required}
    return placement


def _toleration(toleration: Toleration) -> Json:
    return {
        "key": toleration.key,
        "operator": "Exists" if toleration.value is None else "Equal",
        "value": toleration.value,
        "effect": toleration.effect,
        "tolerationSeconds": toleration.seconds,
    }
