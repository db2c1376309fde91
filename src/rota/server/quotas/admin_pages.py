"""The console's admin page for limits, prices and grants."""

from starlette.responses import Response

from rota.model.credits import parse_credits
from rota.model.errors import BadInput
from rota.model.limits import DEFAULT, KEYS, TOTAL_KEYS, Scope, key_of, label_of
from rota.model.units import parse_span
from rota.model.words import format_credits
from rota.server.http.console.forms import Fields, checked
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.quotas.reports import Reports
from rota.server.quotas.routes import NewGrant

routes = Routes(admin=True)


@routes.get("/admin/limits")
async def limits(request: PageRequest) -> Response:
    core, directory = request.core, request.core[Directory]
    scopes = [
        *(Scope("team", name) for name in sorted(directory.teams)),
        *(Scope("project", name) for name in sorted(directory.projects)),
        *sorted(Scope("user", each.name) for each in directory.people.values() if each.active),
    ]
    statements = (core[Reports].credits(request.principal, scope) for scope in scopes)
    return request.page(
        "admin/limits.html",
        limits=[(limit, key_of(limit.key)) for limit in core[Limits].everything(request.principal)],
        labelled_keys=[(key, label_of(key)) for key in (*KEYS, *TOTAL_KEYS)],
        scopes=scopes,
        budgets=[each for each in statements if each.allowance is not None and each.payer.kind != "member"],
        pools=[state.pool for state in core[Pools]],
    )


@routes.post("/admin/limits")
async def set_limit(request: PageRequest) -> Response:
    form, scope = request.form, _scope(request.form)
    if (lasts := form.read("lasts", parse_span)) == 0:
        raise BadInput("An override must last for some time. For good, give no duration.")
    await request.core[Limits].change(request.principal, scope, {form["key"]: form["value"]}, lasts)
    whom = "everyone" if scope == DEFAULT else scope
    return request.done(f"`{form['key']}` is {'no longer set' if form['value'] == 'inherit' else 'set'} for {whom}.")


@routes.post("/admin/grants")
async def grant(request: PageRequest) -> Response:
    wanted = checked(NewGrant, **request.form.given("amount", "note"))
    if (scope := _scope(request.form)) == DEFAULT:
        raise BadInput("Name the user, team or project that the credits are for.")
    amount, back = parse_credits(wanted.amount.removeprefix("-")), wanted.amount.startswith("-")
    await request.core[Ledger].grant(request.principal, scope, -amount if back else amount, wanted.note)
    return request.done(f"{format_credits(amount)} are {'taken back from' if back else 'granted to'} {scope}.")


@routes.post("/admin/prices")
async def set_prices(request: PageRequest) -> Response:
    form = request.form
    typed = {key: form[key] or "none" for key in ("price.gpu", "price.cpu", "price.memory", "price.volume", "budget")}
    typed |= {f"price.gpu.{model}": "none" for model in request.core[Pools][form["pool"]].pool.prices.models}
    for model, price in form.settings("models").items():
        typed.pop(f"price.gpu.{model}", None)  # so that it is applied after a `none` for another spelling of it
        typed[f"price.gpu.{model}"] = price
    await request.core[PoolAdmin].change(request.principal, form["pool"], typed)
    return request.done(f"Pool {form['pool']} has its new prices. Work that has started keeps the old.")


def _scope(form: Fields) -> Scope:
    kind, _, name = form["scope"].partition(" ")
    if kind not in ("default", "user", "team", "project"):
        raise BadInput("Choose whom it is for.")
    return DEFAULT if kind == "default" else Scope(kind, name)
