"""The options that Rota does not obey itself. A real Slurm is given them. Elsewhere most mean nothing."""

from rota.dialect.choices import Choice, Choices
from rota.dialect.unheeded import CONTAINERS, NO_CONTAINERS, REFUSED, layout_fault
from rota.formats.slurm.mail import unknown_types
from rota.model.errors import BadOption, Refused, quoted
from rota.model.requests import Unheeded

# Those that become part of the request, or are for the client, which a real Slurm would hear twice. And
# --get-user-env, which is ignored everywhere: a job that is given no PATH gets a login's environment anyway.
_NOT_PASSED_ON = """
    account array begin chdir clusters comment cpus-per-gpu cpus-per-task dependency error exclude exclusive export
    get-user-env gpus gpus-per-node gpus-per-task gres hold ignore-pbs input job-name kill-on-invalid-dep mem
    mem-per-cpu mem-per-gpu mincpus no-requeue nodelist nodes ntasks ntasks-per-gpu ntasks-per-node open-mode output
    overcommit parsable partition qos quiet requeue signal test-only time verbose wait wrap
""".split()  # noqa: SIM905
# These would get round Rota's own count of what a run holds, or of whose it is.
_NOWHERE = {
    "tres-per-task": "use --gpus-per-task and --cpus-per-task",
    "gpus-per-socket": "use --gpus-per-node",
    "export-file": "use --export",
    **REFUSED,
}
_WARNED = {
    "bb": "there are no burst buffers",
    "bbf": "there are no burst buffers",
    "constraint": "nodes have no features; name a GPU model as in --gres=gpu:a100:1",
    "deadline": "the job stays in the queue however late it is",
    "licenses": "Rota does not count licences",
    "module": "load modules in the script",
    "no-kill": "a job is requeued when any of its nodes is lost",
    "ntasks-per-socket": "use --ntasks-per-node",
    "reservation": "there are no advance reservations",
    "tmp": "Rota does not count temporary disk space",
}


def passed_on(choices: Choices) -> tuple[str, ...]:
    known = (choice for choice in choices.winners() if choice.name not in _NOT_PASSED_ON)
    return tuple(choice.word for choice in (*known, *choices.unknown))


def review(choices: Choices) -> Unheeded:
    chosen = choices.winners()
    for choice in chosen:
        if choice.name in _NOWHERE:
            raise Refused(choice.say(f"Rota cannot obey --{choice.name}: {_NOWHERE[choice.name]}."))
    refusals = [
        *(BadOption(each.say(f"unrecognized option {quoted(f'--{each.name}')}")) for each in choices.unknown),
        *(
            Refused(each.say(f"Rota cannot obey --{each.name}: {NO_CONTAINERS}."))
            for each in chosen
            if each.name in CONTAINERS
        ),
    ]
    reasons = {each: _WARNED.get(each.name) or _layout_fault(choices, each) for each in chosen}
    warned = [each for each in chosen if reasons[each] and each.value.lower() != "none"]
    warnings = tuple(each.say(f"--{each.name} is ignored: {reasons[each]}.") for each in warned)
    if types := unknown_types(choices.text("mail-type") or ""):
        warnings += (f"--mail-type: Rota sends no mail for {quoted(','.join(types))}.",)
    return Unheeded(warnings, next(iter(refusals), None))


def _layout_fault(choices: Choices, choice: Choice) -> str | None:
    """srun has said so itself, before it asked for a job."""
    return None if choices.command == "srun" else layout_fault(choice.name, choice.value)
