"""Finds runs, live and ended alike."""

from contextlib import suppress
from dataclasses import replace

from rota.control.directory import Directory
from rota.control.live import LiveRuns
from rota.control.pools import Pools
from rota.model.aliases import ANY_NAME
from rota.model.errors import NotFound
from rota.model.runs import Run, Search
from rota.store.store import Store


class Searches:
    def __init__(self, store: Store, live: LiveRuns, directory: Directory, pools: Pools) -> None:
        self._store, self._live, self._directory, self._pools = store, live, directory, pools

    async def page(self, search: Search, after: int, limit: int) -> list[Run]:
        """Oldest first. A pool or a team that is gone still has its runs."""
        search, owners = self._resolved(search)
        await self._store.journal.commit_if_possible()
        return await self._store.search(search, owners, after, limit, self._live.get)

    def live(self, search: Search) -> list[Run]:
        """Those that have not ended, by its users, names, pools and teams."""
        search, owners = self._resolved(search)
        runs = list(self._live)
        if users := set(owners):
            runs = [run for run in runs if run.owner in users]
        if names := set(search.names):
            runs = [run for run in runs if run.request.name in names]
        if pools := set(search.pools):
            runs = [run for run in runs if run.grant.pool in pools]
        if teams := set(search.teams):
            runs = [run for run in runs if (run.grant.team or run.request.account) in teams]
        return runs

    def _resolved(self, search: Search) -> tuple[Search, list[int]]:
        """With what its aliases mean, and the ids of its users."""
        owners = [self._directory.person(name, past=True).id for name in search.users]
        pools = list(search.pools)
        for name in search.pools:
            with suppress(NotFound):
                pools.append(self._pools.known_as(name).pool.name)
        teams = [team for name in search.teams for team in self._teams(name)]
        return replace(search, pools=pools, teams=teams), owners

    def _teams(self, name: str) -> list[str]:
        teams = self._directory.teams
        if name in teams:
            return [name]
        aliased = ([team.name for team in teams.values() if alias in team.aliases] for alias in (name, ANY_NAME))
        return next(filter(None, aliased), [name])
