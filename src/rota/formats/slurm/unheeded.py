"""The options that Rota cannot obey, and whose loss would matter. Any other that it has no use for is let pass."""

from rota.dialect.choices import Choices
from rota.model.errors import Refused

_NO_CONTAINERS = "this job would run outside the container that it expects"
_REFUSED = {
    "container": _NO_CONTAINERS,
    "container-image": _NO_CONTAINERS,
    "image": _NO_CONTAINERS,
    "export-file": "use --export",
    "nodefile": "use --nodelist",
    "gid": "a job runs as whoever submits it",
    "uid": "a job runs as whoever submits it",
}
_WARNED = {
    "bb": "there are no burst buffers",
    "bbf": "there are no burst buffers",
    "constraint": "nodes have no features; name a GPU model as in --gres=gpu:a100:1",
    "deadline": "the job stays in the queue however late it is",
    "gpus-per-socket": "use --gpus-per-node",
    "licenses": "Rota does not count licences",
    "mail-type": "Rota sends no mail",
    "module": "load modules in the script",
    "no-kill": "a job is requeued when any of its nodes is lost",
    "ntasks-per-socket": "use --ntasks-per-node",
    "reservation": "there are no advance reservations",
    "tmp": "Rota does not count temporary disk space",
}


def review(choices: Choices) -> list[str]:
    """Returns warnings."""
    warnings = []
    for choice in choices.winners():
        if choice.name in _REFUSED:
            raise Refused(choice.say(f"Rota cannot obey --{choice.name}: {_REFUSED[choice.name]}."))
        if choice.name in _WARNED and choice.value.lower() != "none":
            warnings.append(choice.say(f"--{choice.name} is ignored: {_WARNED[choice.name]}."))
    return warnings
