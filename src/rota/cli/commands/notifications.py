"""`rota notify`."""

from __future__ import annotations

from rota.cli.output import note, print_fields, print_json
from rota.client.transport import Transport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.people import SubscriptionView


def notify(parser: Parser) -> None:
    parser.add_argument("--user", help="as an admin, show someone else's")
    parser.json_flag()
    args = parser.parse()
    _show(Transport().get("/notifications", user=args.user), args.json)


def notify_set(parser: Parser) -> None:
    parser.add_argument("--email", metavar="ADDRESS", help="or none")
    parser.add_argument("--webhook", metavar="URL", help="as Slack, Mattermost or Teams gives it; or none")
    events = "start, end, fail, requeue, timeout, idle and credit, with commas; or all, or none"
    parser.add_argument("--on", metavar="EVENTS", help=f"any of {events}")
    parser.add_argument("--user", help="as an admin, set someone else's")
    parser.json_flag()
    args = parser.parse()
    change = {"email": args.email, "webhook": args.webhook, "events": args.on}
    parser.require_change(change)
    _show(Transport().patch("/notifications", {"user": args.user, **change}), args.json)


def notify_test(parser: Parser) -> None:
    parser.parse()
    note(f"Sent to {' and '.join(Transport().post('/notifications/test'))}.")


def _show(subscription: SubscriptionView, as_json: bool) -> None:
    if as_json:
        print_json(subscription)
        return
    email, webhook = subscription["email"], subscription["webhook"]
    print_fields({"Email": email, "Webhook": webhook, "On": ", ".join(subscription["events"]) or "nothing"})
    if not (email or webhook):
        note("Nothing can reach you yet. Give an address with `rota notify set --email` or `--webhook`.")
