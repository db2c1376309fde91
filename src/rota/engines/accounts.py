"""Unix accounts, as the system knows them."""

import os
import pwd

from rota.model.people import Account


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
