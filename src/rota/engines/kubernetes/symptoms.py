"""What the state of a pod and its node means for an attempt."""

from typing import NamedTuple

from rota.engines.kubernetes.manifests import NO_PYTHON
from rota.engines.kubernetes.objects import JOB, LENDER, Container, Pod
from rota.model.runs import Cause
from rota.model.words import format_duration

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
_PULL_FAILED = ("ErrImagePull", "ImagePullBackOff")
_NO_SUCH_IMAGE = ("not found", "manifest unknown")
_NOT_ALLOWED = ("denied", "unauthorized", "forbidden")
_PULL_PATIENCE = 45  # for the kubelet's first three tries
_BIND_PATIENCE = 120  # an earlier pod may still be on its way out
_FOR_THE_PLANNER = 1  # time for the planner to hear of the other pods too

INTERRUPTED = "The server was restarted while its pods were starting."
WITHOUT_PYTHON = "Its image has no Python 3.8 or later, which Rota needs beside a job."


class Symptom(NamedTuple):
    """Something that is wrong with a pod.

    It ends the attempt once it has lasted for `patience` seconds, or at the deadline for a start if that is None.
    """

    cause: Cause
    words: str
    patience: float | None = 0
    kind: str = ""  # the same for as long as it lasts, whatever the words


def of_silent_node(node: str, lost_after: int, begun: bool) -> Symptom:
    """Return the symptom of a node that has stopped reporting.

    The pod's own lease runs out before Rota has waited this long, so its processes are then gone.
    """
    words = f"Node {node} has stopped reporting, and counts as lost after {format_duration(lost_after)}."
    return Symptom(Cause.LOST, words, lost_after + 1 if begun else 0, "silence")


def of_vanishing(what: str, lost_after: int) -> Symptom:
    """Return the symptom of a running pod or node that was deleted.

    No kubelet has said that its processes are gone, so its lease is waited out.
    """
    return Symptom(Cause.LOST, f"{what} was deleted while it ran.", lost_after + 1, "silence")


def of_deletion(pod: Pod | None) -> Symptom:
    return Symptom(Cause.LOST, _sentence("Its pod was deleted", pod.disruption if pod else None))


def of_pod(
    pod: Pod | None, begun: bool, on_demand: bool, crowded_out: bool, has_secrets: bool = False
) -> Symptom | None:
    """Return what is wrong with a pod, or None while its job's container runs.

    `crowded_out` is whether other pods have taken the capacity that was planned for it.
    """
    if pod is None or (pod.deleted and not pod.runs):
        return of_deletion(pod)
    if pod.failure:
        return Symptom(Cause.LOST, _sentence(f"Node {pod.node} gave up its pod", pod.failure))
    if pod.unschedulable is not None:
        words = _sentence("Kubernetes cannot schedule its pod", pod.unschedulable)
        if crowded_out:
            return Symptom(Cause.REQUEUED, words, _FOR_THE_PLANNER, "crowded")
        return Symptom(Cause.LAUNCH_FAILED, words, None if on_demand else _BIND_PATIENCE, "unbound")
    for container in pod.containers:
        if symptom := _of_container(container, begun, pod.disruption, has_secrets):
            return symptom
    if pod.runs:
        return None
    doing = f"is pulling its image or mounting its volumes: see `kubectl describe -n {pod.namespace} pod {pod.name}`"
    return Symptom(Cause.LAUNCH_FAILED, f"Its pod {doing if pod.node else 'has yet to be scheduled'}.", None)


def _of_container(container: Container, begun: bool, disruption: str | None, has_secrets: bool) -> Symptom | None:
    reason, message = container.reason, container.message
    if container.state == "terminated" and (container.exit_code or container.name == JOB):
        return _of_exit(container, begun, disruption)
    if reason in _HOPELESS:
        return Symptom(Cause.LAUNCH_FAILED, _sentence("Its image cannot be used", message))
    if reason in _PULL_FAILED:
        # A busy kubelet makes its first try before it has the pod's pull secrets.
        final = _NO_SUCH_IMAGE if has_secrets else (*_NO_SUCH_IMAGE, *_NOT_ALLOWED)
        patience = 0 if any(sign in message.lower() for sign in final) else _PULL_PATIENCE
        return Symptom(Cause.LAUNCH_FAILED, _sentence("Its image cannot be pulled", message), patience, "pull")
    if container.state == "waiting" and reason.endswith("Error"):
        return Symptom(Cause.LAUNCH_FAILED, _sentence("Its container cannot be made", message), _PULL_PATIENCE, "make")
    return None


def _of_exit(container: Container, begun: bool, disruption: str | None) -> Symptom:
    if container.reason == "OOMKilled":
        return Symptom(Cause.OUT_OF_MEMORY, "")
    if begun or disruption or not container.exit_code:
        return Symptom(Cause.LOST, _sentence("Its pod ended under it", disruption or container.message))
    if container.exit_code == NO_PYTHON and container.name == LENDER:
        return Symptom(Cause.LAUNCH_FAILED, f"{WITHOUT_PYTHON} Nor has its pool's python-image.")
    if container.exit_code == NO_PYTHON:
        return Symptom(Cause.LAUNCH_FAILED, WITHOUT_PYTHON)
    return Symptom(Cause.LAUNCH_FAILED, _sentence("Its container did not start", container.message))


def _sentence(start: str, cause: str | None) -> str:
    """Join a start and a cause into a sentence. A long cause loses its middle, since its end says the most."""
    said = " ".join((cause or "").split()).rstrip(".")
    return f"{start}: {said if len(said) < 600 else f'{said[:200]} ... {said[-400:]}'}." if said else f"{start}."
