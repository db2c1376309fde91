"""Who is to be on a cluster, and under which limits."""

import asyncio
import grp
import time
from collections.abc import Sequence
from contextlib import suppress

from rota.clusters.members import Group, Member, Roster
from rota.control.accounts import look_up, own_account
from rota.control.directory import Directory
from rota.control.keys import Keys
from rota.control.ledger import Ledger
from rota.control.limits import Limits
from rota.model.limits import HELD_KEYS, Scope
from rota.model.people import Account, Person, Principal
from rota.model.pools import Pool


class Rosters:
    def __init__(self, directory: Directory, keys: Keys, limits: Limits, ledger: Ledger) -> None:
        self._directory, self._keys, self._limits, self._ledger = directory, keys, limits, ledger
        self._seen: dict[Person, tuple[Account, str]] = {}  # with the name of its group

    async def of(self, pool: Pool, earlier: Sequence[tuple[Account, str]] = ()) -> Roster:
        """A directory that is down must shut nobody out, so an account that cannot be found is taken from `earlier`."""
        people = [person for person in self._directory.people.values() if person.active]
        for person in people:
            if person not in self._seen and (found := await _account_of(person, earlier)):
                self._seen[person] = found
        now = time.time()
        rules = self._limits.rules(now)
        heirs = [person for person in people if person.suffix and self._has_earlier_users_account(person)]
        everyone = [self._member(each, pool, now) for each in people if each in self._seen and each not in heirs]
        teams = (
            Group(name, team.weight, {key: rules.shared(Scope("team", name), key).value for key in HELD_KEYS})
            for name, team in self._directory.teams.items()
        )
        left_out = [f"{each.name}, since {each.unfit}" for each in everyone if each.unfit]
        left_out += (f"{each.name}, since an earlier user had that account's name and uid" for each in heirs)
        return Roster(tuple(each for each in everyone if not each.unfit), tuple(teams), tuple(left_out))

    def _has_earlier_users_account(self, person: Person) -> bool:
        """On the hosts it would be the very same account, with the earlier user's home folder."""
        others = (each for each in self._directory.people.values() if each.id < person.id)
        return any((each.account or each.name, each.uid) == (person.account, person.uid) for each in others)

    def _member(self, person: Person, pool: Pool, now: float) -> Member:
        rules, keys = self._limits.rules(now), self._keys.listed(Principal(person), None)
        teams: tuple[str | None, ...] = person.teams or (None,)
        return Member(
            *self._seen[person],
            admin=person.admin,
            keys=tuple(f"{key.algorithm} {key.content}" for key in keys),
            teams=person.teams,
            barred=frozenset(team for team in teams if self._is_barred(person, team, pool, now)),
            weight=person.weight,
            caps={key: rules.personal(person, key).value for key in (*HELD_KEYS, "slots_per_run", "max_runtime")},
        )

    def _is_barred(self, person: Person, team: str | None, pool: Pool, now: float) -> bool:
        """Credits that are held are not yet spent, and may be held by the very run that Slurm is to start."""
        if pool.teams and team not in pool.teams:
            return True
        payers = (self._ledger.payer(person, team, None, now), Scope("pool", pool.name)) if pool.prices else ()
        balances = (self._ledger.balance(payer, now) for payer in payers)
        return any(available is not None and available + held <= 0 for available, held, _ in balances)


async def _account_of(person: Person, earlier: Sequence[tuple[Account, str]]) -> tuple[Account, str] | None:
    if account := await own_account(person):
        return account, await asyncio.to_thread(_group_of, account)
    known = next((each for each in earlier if (each[0].name, each[0].uid) == (person.account, person.uid)), None)
    return known if known and not await look_up(known[0].uid) else None  # unless the uid is now someone else's


def _group_of(account: Account) -> str:
    with suppress(KeyError):
        return grp.getgrgid(account.gid).gr_name
    return account.name
