"""Asks the system about Unix accounts. It may ask a directory server in turn, so this is done off the loop."""

import asyncio
import grp
import os
import pwd
from collections.abc import Sequence

from rota.model.people import Account, Person


def account_of(who: int | str) -> Account | None:
    """By uid or name. None may also mean that the directory is down."""
    try:
        entry = pwd.getpwuid(who) if isinstance(who, int) else pwd.getpwnam(who)
    except (KeyError, ValueError):
        if who != os.geteuid():
            return None
        # A container may run the server under a uid that has no name.
        return Account(str(who), os.geteuid(), os.getegid(), (), os.environ.get("HOME", "/"), "/bin/sh")
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell)


async def look_up(who: int | str) -> Account | None:
    return await asyncio.to_thread(account_of, who)


async def own_account(person: Person) -> Account | None:
    """None too if their uid has since been given to someone else."""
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
