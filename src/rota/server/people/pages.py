"""A person's ways in, their secrets, and how they are told of things."""

from starlette.responses import Response

from rota.model.storage.secrets import trimmed
from rota.model.units import parse_span
from rota.model.words import format_duration, listed
from rota.server.features.notifications.routes import NotificationSettings, subscription_view
from rota.server.features.notifications.service import Notifications, SubscriptionChange
from rota.server.features.secrets.service import Secrets
from rota.server.features.ssh_gateway.service import Keys
from rota.server.http.console.forms import checked
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.people.directory import Directory
from rota.server.people.routes import NewToken
from rota.server.people.sign_in.sessions import Sessions
from rota.server.people.sign_in.tokens import Tokens

routes = Routes()


@routes.get("/account")
async def account(visit: PageRequest) -> Response:
    core, principal = visit.core, visit.principal
    tokens = [(token, core[Directory].people[token.person].name) for token in core[Tokens].listed(principal)]
    return visit.page(
        "account.html",
        keys=core[Keys].listed(principal, None),
        tokens=tokens,
        secrets=core[Secrets].listed(principal),
        notifications=subscription_view(core[Notifications].of(principal)),
        channels=core[Notifications].outbox.channels,
        sessions=core[Sessions].listed(principal),
    )


@routes.post("/account/keys")
async def add_keys(visit: PageRequest) -> Response:
    keys = await visit.core[Keys].add(visit.principal, visit.form["keys"])
    return visit.done(f"You can now enter your runs with {listed(key.label or key.fingerprint for key in keys)}.")


@routes.post("/account/keys/remove")
async def remove_key(visit: PageRequest) -> Response:
    await visit.core[Keys].remove(visit.principal, visit.form["fingerprint"], None)
    return visit.done("The key is removed.")


@routes.post("/account/secrets")
async def set_secret(visit: PageRequest) -> Response:
    form = visit.form
    value = trimmed(form.exact("value").removeprefix("\ufeff"))
    secret = await visit.core[Secrets].put(visit.principal, form["name"], value, form["team"] or None)
    return visit.done(f"{secret.name} is set. Give a run `--secret {secret.name}`.")


@routes.post("/account/secrets/{name}/remove")
async def remove_secret(visit: PageRequest) -> Response:
    form = visit.form
    await visit.core[Secrets].remove(visit.principal, visit.name, form["team"] or None, form["user"] or None)
    return visit.done(f"{visit.name} is removed.")


@routes.post("/account/notifications")
async def set_notifications(visit: PageRequest) -> Response:
    """A webhook's address is a secret that no page shows, so an empty field keeps it."""
    form, events = visit.form, ",".join(visit.form.every("events")) or "none"
    wanted = checked(NotificationSettings, **form.given("webhook"), email=form["email"] or "none", events=events)
    change = SubscriptionChange(wanted.email, wanted.webhook, wanted.events)
    await visit.core[Notifications].change(visit.principal, None, change)
    return visit.done("Your notifications are changed.")


@routes.post("/account/notifications/test")
async def try_notifications(visit: PageRequest) -> Response:
    return visit.done(f"A message has gone to {listed(await visit.core[Notifications].test(visit.principal))}.")


@routes.post("/account/tokens")
async def create_token(visit: PageRequest) -> Response:
    wanted = checked(NewToken, **visit.form.given("name", "expires"))
    token, secret = await visit.core[Tokens].create(visit.principal, None, wanted.name, parse_span(wanted.expires))
    lasts = format_duration(round(token.expires_at - token.created_at), 2)
    ends = " It ends with the token that signed this browser in." if token.parent else ""
    text = f"Token {token.id} is made, and lasts {lasts}.{ends} Copy it now: it is not shown again."
    return visit.done(text, secret=secret)


@routes.post("/account/tokens/{name}/revoke")
async def revoke_token(visit: PageRequest) -> Response:
    await visit.core[Tokens].revoke(visit.principal, visit.name)
    return visit.done(f"Token {visit.name} is revoked.")


@routes.post("/account/sessions/{name}/end")
async def end_session(visit: PageRequest) -> Response:
    await visit.core[Sessions].end(visit.principal, visit.name)
    return visit.done("That browser is signed out.")
