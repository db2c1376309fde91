"""The console's account page: a user's SSH keys, tokens, sessions, secrets and notifications."""

import time

from starlette.responses import Response

from rota.model.notifications import Event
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
async def account(request: PageRequest) -> Response:
    core, principal = request.core, request.principal
    tokens = [(token, core[Directory].people[token.person].name) for token in core[Tokens].listed(principal)]
    return request.page(
        "account.html",
        keys=core[Keys].listed(principal, None),
        tokens=tokens,
        now=time.time(),
        secrets=core[Secrets].listed(principal),
        notifications=subscription_view(core[Notifications].of(principal)),
        channels=core[Notifications].outbox.channels,
        sessions=core[Sessions].listed(principal),
    )


@routes.post("/account/keys")
async def add_keys(request: PageRequest) -> Response:
    keys = await request.core[Keys].add(request.principal, request.form["keys"])
    return request.done(f"You can now enter your runs with {listed(key.label or key.fingerprint for key in keys)}.")


@routes.post("/account/keys/remove")
async def remove_key(request: PageRequest) -> Response:
    await request.core[Keys].remove(request.principal, request.form["fingerprint"], None)
    return request.done("The key is removed.")


@routes.post("/account/secrets")
async def set_secret(request: PageRequest) -> Response:
    form = request.form
    value = trimmed(form.exact("value").removeprefix("\ufeff"))
    secret = await request.core[Secrets].put(
        request.principal, form["name"], value, form["team"] or None, request.confirmed
    )
    return request.done(f"{secret.name} is set. Give a run `--secret {secret.name}`.")


@routes.post("/account/secrets/{name}/remove")
async def remove_secret(request: PageRequest) -> Response:
    form = request.form
    team, user = form["team"] or None, form["user"] or None
    await request.core[Secrets].remove(request.principal, request.name, team, user, request.confirmed)
    return request.done(f"{request.name} is removed.")


@routes.post("/account/notifications")
async def set_notifications(request: PageRequest) -> Response:
    """Change the notification settings. No page shows a webhook's secret address, so an empty field keeps it."""
    saved = request.core[Notifications].of(request.principal)
    events = ",".join(event for event in Event if event in saved.events)
    changed = request.form.changes({"email": saved.email, "events": events}) | request.form.given("webhook")
    if not changed:
        return request.unchanged()
    wanted = checked(NotificationSettings, **{name: text or "none" for name, text in changed.items()})
    change = SubscriptionChange(wanted.email, wanted.webhook, wanted.events)
    await request.core[Notifications].change(request.principal, None, change)
    return request.done("Your notifications are changed.")


@routes.post("/account/notifications/test")
async def try_notifications(request: PageRequest) -> Response:
    return request.done(f"A message has gone to {listed(await request.core[Notifications].test(request.principal))}.")


@routes.post("/account/tokens")
async def create_token(request: PageRequest) -> Response:
    wanted = checked(NewToken, **request.form.given("name", "expires"))
    token, secret = await request.core[Tokens].create(request.principal, None, wanted.name, parse_span(wanted.expires))
    lasts = format_duration(round(token.expires_at - token.created_at), 2)
    ends = " It ends with the token that signed this browser in." if token.parent else ""
    text = f"Token {token.id} is made, and lasts {lasts}.{ends} Copy it now: it is not shown again."
    return request.done(text, secret=secret)


@routes.post("/account/tokens/{name}/revoke")
async def revoke_token(request: PageRequest) -> Response:
    await request.core[Tokens].revoke(request.principal, request.name)
    return request.done(f"Token {request.name} is revoked.")


@routes.post("/account/sessions/{name}/end")
async def end_session(request: PageRequest) -> Response:
    await request.core[Sessions].end(request.principal, request.name)
    return request.done("That browser is signed out.")
