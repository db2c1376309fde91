"""The console's scheduling page: a pool's order, teams' priorities and weights, and a preview on last month's jobs."""

import time
from typing import NamedTuple

from starlette.responses import Response

from rota.model.errors import BadInput, Refused
from rota.model.people import Team
from rota.model.pools import Backfill, Pool, QueueOrder
from rota.model.units import CORE
from rota.server.core.pool_state import PoolState
from rota.server.core.store.history import DAY
from rota.server.http.console.forms import Fields, checked
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.people.directory import Directory
from rota.server.people.routes import TeamSettings
from rota.server.people.teams import TeamChange, Teams
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.runs.search import Browsing
from rota.simulator.comparisons import Question, compare_apart
from rota.simulator.replay import Entitlements
from rota.simulator.scenarios import Scenario
from rota.simulator.traces.runs import job_of

routes = Routes(admin=True)

_MAX_JOBS = 10_000
_TEAM_KEYS = ("weight", "priority")


class Policy(NamedTuple):
    order: QueueOrder
    backfill: Backfill
    teams: list[Team]

    def fields(self) -> dict[str, object]:
        """Return its values by the names of the form's fields."""
        teams = {f"{key}.{team.name}": getattr(team, key) for team in self.teams for key in _TEAM_KEYS}
        return {"order": self.order, "backfill": self.backfill, **teams}


@routes.get("/admin/scheduling")
async def scheduling(request: PageRequest) -> Response:
    state = request.core[Pools][request.query["pool"] or None]
    pools = [each.pool.name for each in request.core[Pools]]
    return request.page("admin/scheduling.html", state=state, pools=pools, policy=_present(request, state.pool))


@routes.post("/admin/scheduling")
async def apply(request: PageRequest) -> Response:
    core, state = request.core, request.core[Pools][request.form["pool"]]
    present = _present(request, state.pool)
    if not (changed := request.form.changes(present.fields())):
        return request.unchanged()
    team_changes = {team.name: _team_change(request.form, team) for team in present.teams}
    if typed := {key: text for key, text in changed.items() if key in ("order", "backfill")}:
        await core[PoolAdmin].change(
            request.principal, state.pool.name, typed, lambda now: request.form.changes(_present(request, now).fields())
        )
    for name, change in team_changes.items():
        if change != TeamChange():
            await core[Teams].change(request.principal, name, change)
    return request.done(f"Pool {state.pool.name} goes by its new rules from the next run that starts.")


@routes.post("/admin/scheduling/preview")
async def preview(request: PageRequest) -> Response:
    state = request.core[Pools][request.form["pool"]]
    present = _present(request, state.pool)
    questions = [_question(request, state, policy) for policy in (present, _proposed(request.form, present))]
    if request.console.simulating.locked():
        raise Refused("Another preview is being worked out. Try again when it is done.")
    async with request.console.simulating:
        runs = await request.core[Browsing].ended_since(state.pool.name, time.time() - 30 * DAY, _MAX_JOBS)
        jobs = [job for job in map(job_of, runs) if job and questions[0].scenario.holds(job)]
        before, after = await compare_apart(jobs, questions) if jobs else (None, None)
    return request.page("admin/preview.html", before=before, after=after, cut=len(runs) == _MAX_JOBS)


def _present(request: PageRequest, pool: Pool) -> Policy:
    teams = [team for _, team in sorted(request.core[Directory].teams.items())]
    return Policy(pool.order, pool.backfill, teams)


def _proposed(form: Fields, present: Policy) -> Policy:
    teams = [_team_change(form, team).applied_to(team) for team in present.teams]
    return Policy(form.choice("order", present.order), form.choice("backfill", present.backfill), teams)


def _team_change(form: Fields, team: Team) -> TeamChange:
    typed = {key: form[name] for key in _TEAM_KEYS if (name := f"{key}.{team.name}") in form}
    try:
        return checked(TeamSettings, **typed).read()
    except BadInput as error:
        raise BadInput(f"Team {team.name}: {error}") from None


def _question(request: PageRequest, state: PoolState, policy: Policy) -> Question:
    nodes, people = state.inventory.nodes, request.core[Directory].people.values()
    cpus, gpus = sum(node.millicpus for node in nodes) // CORE, sum(len(node.slots) for node in nodes)
    entitlements = Entitlements(
        team_weights={team.name: team.weight for team in policy.teams},
        team_priorities={team.name: team.priority for team in policy.teams},
        user_weights={person.name: person.weight for person in people},
        user_priorities={person.name: person.priority for person in people},
    )
    return Question(Scenario(cpus or None, gpus, policy.order, policy.backfill), entitlements)
