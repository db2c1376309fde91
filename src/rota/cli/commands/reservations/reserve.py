"""`rota reserve`, `deploy`, `retire`, `extend` and `keep-alive`."""

from __future__ import annotations

import os
from argparse import BooleanOptionalAction

from rota.cli.commands import images
from rota.cli.commands.runs.submit import parse_options
from rota.cli.output import local_time, note, print_json
from rota.cli.prompts import can_ask, confirm
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import Refused
from rota.model.words import counted, format_duration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

    from rota.cli.parsing import Parser
    from rota.client.calls import Json
    from rota.wire.runs import RunView, SubmittedView

_LONG_POLL = 10  # seconds


def reserve(parser: Parser) -> None:
    parser.json_flag()
    args, transport, body = parse_options(parser, "reserve")
    run = create(transport, body)
    print_run(run, args.json)
    note(f"`rota ssh {name_or_id(run)}` enters it once it runs, and `rota retire {name_or_id(run)}` gives it back.")


def deploy(parser: Parser) -> None:
    parser.epilog = "It is `rota container create` and then `start`. One that you already have is only started."
    add_wait_flag(parser)
    args, transport, body = parse_new(parser)
    has_project = os.path.exists(images.dockerfile_path(args.called))
    if has_project and not (body["image"] or body["pool"] or body["compute"]):
        note(f"This is not in the image of your project {args.called}. `rota project launch` builds and deploys that.")
    run = create_and_start(transport, body, wait=not args.no_wait, image=args.image)
    print_run(run, args.json)


def create_and_start(transport: Transport, body: Json, wait: bool = True, image: str | None = None) -> RunView:
    """Create the reservation that a submission names, unless it exists, and start it.

    One that exists must have the GPUs that were asked for, and `image` if that is given.
    """
    try:
        run = create(transport, body)
    except Refused as refusal:
        if "existing" not in refusal.facts:
            raise
        _require_matching(transport.get(calls.reservation_path(refusal.facts["existing"])), body["gpus"], image)
        note(f"You already have {body['name']}, and it stays as it was made. To change that, retire it first.")
        run = calls.reservation_action(transport, refusal.facts["existing"], "start")
    else:
        if not run["gpus"] and body["gpus"] is None:
            note("It has no GPU, since you asked for none with --gpus.")
        folder = images.project_folder(run["name"])
        if run["image"] and f"{folder}:/workspace" in body.get("mounts", ()):
            note(f"{folder} is at /workspace there. Files outside that, your home and its mounts are lost at its end.")
    return wait_until_started(transport, run, wait)


def _require_matching(run: RunView, gpus: str | None, image: str | None) -> None:
    """Refuse to reuse a reservation with another number of GPUs or another image.

    Someone who asks for a GPU must not be handed a reservation that has none.
    """
    from rota.model.gpus import GpuRequest

    if gpus is not None and GpuRequest.parse(gpus).count != run["gpus"]:
        has = counted(run["gpus"], "GPU") if run["gpus"] else "no GPU"
    elif image and image.lower() != (run["image"] or "").lower():
        has = f"the image {run['image']}" if run["image"] else "no image"
    else:
        return
    raise Refused(
        f"You already have {run['name']}, with {has}, and that cannot be changed.\n"
        f"Run `rota retire {run['name']}` and then this again, or choose another name."
    )


def retire(parser: Parser) -> None:
    parser.epilog = "It is `rota container stop` and then `remove`."
    parser.flag("--yes", "-y", help="do not ask before a container's files are lost")
    saving = "add what pip installed there to its image, or do not (default: ask, at a terminal)"
    parser.add_argument("--save-packages", action=BooleanOptionalAction, help=saving)
    args, transport = parse_name(parser), Transport()
    run: RunView = transport.get(calls.reservation_path(args.name))
    if not run["ended_at"]:
        confirm_loss(run, args.yes)
        run = calls.remove_reservation(transport, run["id"], force=True)
    report_state(run, args.json)
    if run["image"]:
        from rota.cli.commands.images import offer_to_save

        offer_to_save(transport, run, run["image"], args.save_packages, may_ask=not args.yes)


def extend(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help="or an id")
    parser.add_argument("duration", metavar="DURATION", help="how much to add: 30m, 2h, 1d")
    parser.json_flag()
    args = parser.parse()
    run: RunView = Transport().post(calls.reservation_path(args.name, "/extend"), duration=args.duration)
    if args.json:
        print_json(run)
    note(f"The time limit of {name_or_id(run)} is now {format_duration(run['time'] or 0)}.")


def keep_alive(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help="or an id")
    parser.add_argument(
        "duration", metavar="DURATION", nargs="?", default="4h", help="up to 1d; 0 ends it (default: 4h)"
    )
    parser.json_flag()
    args = parser.parse()
    run: RunView = calls.reservation_action(Transport(), args.name, "keep-alive", duration=args.duration)
    if args.json:
        print_json(run)
    name, until = name_or_id(run), local_time(run["kept_until"])
    note(f"{name} is not stopped for idleness before {until}." if until else f"{name} has no keep-alive.")


def parse_name(parser: Parser) -> Namespace:
    """Parse the command line of a command that acts on an existing reservation."""
    parser.add_argument("name", metavar="NAME", help="or an id")
    parser.json_flag()
    return parser.parse()


def parse_new(parser: Parser) -> tuple[Namespace, Transport, Json]:
    """Parse the command line of a command that creates a reservation called NAME, and build its submission."""
    parser.add_argument("called", metavar="NAME", help="what to call it")
    parser.json_flag()
    args, transport, body = parse_options(parser, "reserve")
    if body["name"] not in (None, args.called):
        parser.error("it has two names. Leave out --name")
    return args, transport, with_project_defaults(transport, body | {"name": args.called})


def with_project_defaults(transport: Transport, body: Json) -> Json:
    """Add the image and the ~/workspace folder that have the reservation's name, if no others are asked for."""
    name, image, mounts = body["name"], body["image"], body.get("mounts", [])
    if body["pool"] not in (None, "local") or body["compute"]:
        return body
    image = image or next(
        (each["name"] for each in transport.get("/images") if each["name"].lower() == name.lower()), None
    )
    folder = images.project_folder(name)
    taken = body["project"] or any(":/workspace:" in f"{each.rstrip('/')}:" for each in mounts)
    if image and "folder" in body and not taken and os.path.isdir(folder):
        mounts = [*mounts, f"{folder}:/workspace"]
    return body | {"image": image, "mounts": mounts}


def add_wait_flag(parser: Parser) -> None:
    parser.flag("--no-wait", help="return at once if it must wait in the queue")


def create(transport: Transport, body: Json) -> RunView:
    answer: SubmittedView = calls.submit(transport, "/runs", body | {"kind": "reservation"})
    for text in answer["warnings"] + answer["notes"]:
        note(text)
    return answer["run"]


def wait_until_started(transport: Transport, run: RunView, wait: bool) -> RunView:
    """Wait for a reservation to start, and return it. Ctrl-C leaves it in the queue.

    Without `wait`, return as soon as it turns out to be queued.
    """
    last_cause, timeout = "", 0.001
    while run["state"] in ("pending", "starting"):
        try:
            run, timeout = transport.get(calls.reservation_path(run["id"]), wait=timeout), _LONG_POLL
        except KeyboardInterrupt:
            note("")  # the cursor is still after the ^C
            note(f"{name_or_id(run)} will still start. `rota retire {name_or_id(run)}` gives it up.")
            raise
        if run["state"] == "pending" and run["waiting_for"] != last_cause:
            last_cause = run["waiting_for"]
            note(f"{name_or_id(run)} is waiting. {run['reason']}")
            if not wait:
                break
    if run["state"] == "pending":
        return run
    if run["state"] != "running":
        raise Refused(f"{name_or_id(run)} did not start, and is {run['state']}. {run['reason']}")
    name = name_or_id(run)
    note(f"{name} is running. `rota ssh {name}` enters it, and `rota jupyter {name}` opens a notebook.")
    return run


def confirm_loss(run: RunView, yes: bool) -> None:
    """Warn that a container's own files will be lost, and ask at a terminal whether to go on."""
    if not run["image"] or not run["attempts"]:
        return
    note(f"What {name_or_id(run)} has in /workspace, your home and its mounts is kept. Its other files are lost.")
    if not yes and can_ask() and not confirm("Go on?"):
        raise Refused("Nothing was changed.")


def name_or_id(run: RunView) -> str:
    """Return what to call a run in a command: a named reservation's name, or else the id."""
    return str(run["id"] if run["kind"] != "reservation" or run["name"] == "reservation" else run["name"])


def print_run(run: RunView, as_json: bool) -> None:
    if as_json:
        print_json(run)
    else:
        print(run["id"])


def report_state(run: RunView, as_json: bool) -> None:
    if as_json:
        print_json(run)
    note(f"{name_or_id(run)}: {run['reason']}")
