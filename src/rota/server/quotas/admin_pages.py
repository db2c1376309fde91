"""The console's admin page for limits, prices and grants."""

from functools import partial
from typing import NamedTuple

from starlette.responses import Response

from rota.model.errors import BadInput
from rota.model.limits import DEFAULT, KEYS, TOTAL_KEYS, Scope, label_of
from rota.model.pools import Pool
from rota.model.units import parse_span
from rota.server.core.permissions import passes
from rota.server.http.console.forms import Fields, checked, write_settings
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.budgets import Budgets
from rota.server.quotas.limits import Limits, Term
from rota.server.quotas.policy import Limit
from rota.server.quotas.reports import Reports
from rota.server.quotas.routes import NewGrant

routes = Routes(admin=True)

_PRICE_FIELDS = ("price.gpu", "price.cpu", "price.memory", "price.volume", "budget")
_MODEL = "price.gpu."


class Row(NamedTuple):
    """A limit as the page lists it."""

    limit: Limit
    term: Term
    removed: bool  # its user is, so it can only be unset


@routes.get("/admin/limits")
async def limits(request: PageRequest) -> Response:
    core, directory = request.core, request.core[Directory]
    found = core[Limits].everything(request.principal)
    return request.page(
        "admin/limits.html",
        limits=[Row(each, Term.of(each), not passes(directory.require, each.scope)) for each in found],
        labelled_keys=[(key, label_of(key)) for key in (*KEYS, *TOTAL_KEYS)],
        scopes=directory.scopes(),
        budgets=core[Reports].all_budgets(request.principal),
        pools=[(state, _prices(state.pool), write_settings(_model_prices(state.pool))) for state in core[Pools]],
    )


@routes.post("/admin/limits")
async def set_limit(request: PageRequest) -> Response:
    form, lasts = request.form, request.form.read("lasts", parse_span)
    term = Term.STANDING if lasts is None else Term.TEMPORARY
    if (old := _saved_limit(request, term)) and form["value"] not in (old.typed, "inherit"):
        request.confirm(f"The {term} limit for {_whom(old.scope)} is {old.amount} at present. Replace it?", "Replace")
    return await _set_limit(request, form["value"], lasts, term)


@routes.post("/admin/limits/change")
async def change_limit(request: PageRequest) -> Response:
    """Change or unset one row of the table: a standing limit, or the temporary one that overrides it."""
    form, term = request.form, request.form.choice("term", Term.STANDING)
    saved = old.typed if (old := _saved_limit(request, term)) else ""
    value = form.changes({"value": saved}).get("value", saved)
    if not old and not value:
        raise BadInput("That limit is no longer set.")
    return await _set_limit(request, value, form.read("lasts", parse_span), term)


async def _set_limit(request: PageRequest, value: str, lasts: int | None, term: Term) -> Response:
    scope, key = _scope(request.form), request.form["key"]
    warnings = await request.core[Budgets].set_limits(request.principal, scope, {key: value}, lasts, term)
    if term is Term.STANDING and (override := _saved_limit(request, Term.TEMPORARY)):
        warnings.append(f"The temporary limit of {override.amount} applies until it ends.")
    result = "no longer set" if value == "inherit" else "set"
    return request.done(f"The {term} limit `{key}` is {result} for {_whom(scope)}.", warnings=warnings)


@routes.post("/admin/grants", idempotent=True)
async def grant(request: PageRequest) -> Response:
    scope, wanted = _scope(request.form), checked(NewGrant, **request.form.given("amount", "note"))
    granted = await request.core[Budgets].grant(
        request.principal, scope, wanted.amount, wanted.note, request.action_key
    )
    return request.done(granted.summary, warnings=granted.warnings)


@routes.post("/admin/prices")
async def set_prices(request: PageRequest) -> Response:
    form, pool = request.form, request.core[Pools][request.form["pool"]].pool
    if not (changed := _changed_prices(form, pool)):
        return request.unchanged()
    typed = {key: text or "none" for key, text in changed.items()}
    result = await request.core[PoolAdmin].change(request.principal, pool.name, typed, partial(_changed_prices, form))
    text = f"Pool {pool.name} has its new prices. Work that has started keeps the old."
    return request.done(text, warnings=result.warnings)


def _changed_prices(form: Fields, pool: Pool) -> dict[str, str]:
    models = form.changed_settings("models", _model_prices(pool))
    return form.changes(_prices(pool)) | {_MODEL + model: price for model, price in models.items()}


def _prices(pool: Pool) -> dict[str, str]:
    return {key: pool.settings().get(key, "") for key in _PRICE_FIELDS}


def _model_prices(pool: Pool) -> dict[str, str]:
    return {key.removeprefix(_MODEL): text for key, text in pool.settings().items() if key.startswith(_MODEL)}


def _saved_limit(request: PageRequest, term: Term) -> Limit | None:
    """Return the standing or temporary limit of the form's scope and key, if one is set."""
    wanted = _scope(request.form), request.form["key"], term
    found = request.core[Limits].everything(request.principal)
    return next((each for each in found if (each.scope, each.key, Term.of(each)) == wanted), None)


def _scope(form: Fields) -> Scope:
    kind, _, name = form["scope"].partition(" ")
    if kind not in ("default", "user", "team", "project"):
        raise BadInput("Choose whom it is for.")
    return DEFAULT if kind == "default" else Scope(kind, name)


def _whom(scope: Scope) -> str:
    return "everyone" if scope == DEFAULT else str(scope)
