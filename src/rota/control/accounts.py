"""Asks the system about Unix accounts. It may ask a directory server in turn, so this is done off the loop."""

import asyncio
import grp
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rota.engines.accounts import account_of
from rota.model.people import Account, Person

# Every call waits for a look-up, so look-ups share no threads with work that may be slow.
LOOKUP_THREADS = ThreadPoolExecutor(16, "accounts")


async def look_up(who: int | str) -> Account | None:
    return await asyncio.get_running_loop().run_in_executor(LOOKUP_THREADS, account_of, who)


async def own_account(person: Person) -> Account | None:
    """None too if their uid has since been given to someone else."""
    if person.uid is not None and person.gid is not None:
        return Account(person.name, person.uid, person.gid, (person.gid,), "/tmp", "/bin/sh")  # any image has these
    account = None if person.uid is None else await look_up(person.uid)
    return account if account and (account.name == person.account or account.uid == os.geteuid()) else None


def in_any(account: Account, groups: Sequence[str]) -> bool | None:
    """None if it is in none of those that could be found, and some could not."""
    unsure = False
    for name in groups:
        try:
            if grp.getgrnam(name).gr_gid in account.groups:
                return True
        except (KeyError, ValueError):
            unsure = True
    return None if unsure else False
