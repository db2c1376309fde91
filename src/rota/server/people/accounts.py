"""Looks up Unix accounts. The system may ask a directory server, so look-ups run in threads."""

import asyncio
import grp
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rota.engines.base import account_of
from rota.model.people import Account, Membership, Person

# Every call waits for a look-up, so look-ups share no threads with work that may be slow.
LOOKUP_THREADS = ThreadPoolExecutor(16, "accounts")


async def look_up(who: int | str) -> Account | None:
    return await asyncio.get_running_loop().run_in_executor(LOOKUP_THREADS, account_of, who)


async def own_account(person: Person) -> Account | None:
    """Return the account that a person's work runs as. None if it is gone, or may be someone else's by now."""
    if not person.holds_uid:
        return None
    if person.uid is not None and person.gid is not None:  # any image has this home and shell
        return Account(person.name, person.uid, person.gid, (person.gid,), "/tmp", "/bin/sh", person.suffix)
    account = None if person.uid is None else await look_up(person.uid)
    if not account or (account.name != person.account and account.uid != os.geteuid()):
        return None
    return replace(account, suffix=person.suffix) if person.suffix else account


async def account_for_files(person: Person) -> Account | None:
    """Return an account by which to find a person's files, even if they were removed or have no account any more."""
    if person.uid is None:
        return None
    found = await own_account(replace(person, membership=Membership.ADDED))
    return found or Account(person.account or person.name, person.uid, person.uid, (), "/", "", person.suffix, True)


def in_any(account: Account, groups: Sequence[str]) -> bool | None:
    """Return whether an account is in any of these groups, or None if that depends on a group that was not found."""
    unsure = False
    for name in groups:
        try:
            if grp.getgrnam(name).gr_gid in account.groups:
                return True
        except (KeyError, ValueError):
            unsure = True
    return None if unsure else False
