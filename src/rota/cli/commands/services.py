"""`rota service`."""

from __future__ import annotations

import time

from rota.cli.output import note, print_json, print_listing
from rota.cli.parsing import count
from rota.client.transport import Transport, segment
from rota.model.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse

    from rota.cli.parsing import Parser
    from rota.wire.manifests import AccessView, ServiceView


def service_list(parser: Parser) -> None:
    as_json = parser.parse_json_flag()
    services: list[ServiceView] = Transport().get("/services")
    print_listing(
        as_json,
        services,
        ["NAME", "USER", "STATE", "READY", "ACCESS", "URL"],
        lambda each: [
            each["name"],
            each["user"],
            each["state"],
            f"{each['ready']}/{each['wanted']}",
            each["url"] and ("public" if each["public"] else "token"),
            each["url"],
        ],
    )


def service_wait(parser: Parser) -> None:
    args, path = _parse_name(parser)
    transport, last_reported = Transport(), None
    service: ServiceView
    while (service := transport.get(path))["state"] not in ("ready", "stopped"):
        if service["state"] in ("failing", "degraded"):
            raise RotaError(f"The service {args.name} is {service['state']}: {service['summary']}")
        waiting = next((each for each in service["replicas"] if each["state"] == "pending"), None)
        if waiting and waiting["run"] != last_reported:
            last_reported = waiting["run"]
            note(f"Run {waiting['run']}: {waiting['reason']}")
        time.sleep(0.2)
    if args.json:
        print_json(service)
    elif service["url"]:
        print(service["url"])


def service_scale(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("replicas", metavar="N", type=count)
    parser.json_flag()
    args = parser.parse()
    _report(args, Transport().patch(f"/services/{segment(args.name)}", {"replicas": args.replicas}))


def service_restart(parser: Parser) -> None:
    args, path = _parse_name(parser)
    _report(args, Transport().post(f"{path}/restart"))


def service_token(parser: Parser) -> None:
    parser.flag("--link", help="print a link that opens the service in a browser")
    parser.flag("--renew", help="make a new token, and end the old one and its links")
    args, path = _parse_name(parser)
    access: AccessView = Transport().post(f"{path}/token", renew=args.renew)
    if args.json:
        print_json(access)
    else:
        print(access["link" if args.link else "token"])


def _parse_name(parser: Parser) -> tuple[argparse.Namespace, str]:
    """Parse the command line, and return the arguments and the service's API path."""
    parser.add_argument("name", metavar="NAME")
    parser.json_flag()
    args = parser.parse()
    return args, f"/services/{segment(args.name)}"


def _report(args: argparse.Namespace, service: ServiceView) -> None:
    if args.json:
        print_json(service)
    else:
        note(
            f"service {service['name']}: {service['summary'].rstrip('.')}. `rota service wait {args.name}` follows it."
        )
