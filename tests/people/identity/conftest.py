import itertools
import os
import pwd
import shutil
from contextlib import suppress

import pytest

from tests.support.shared import Member
from tests.support.users import change_accounts

_NUMBERS = itertools.count()


class Accounts:
    """Real Unix accounts that all have one uid, one after another."""

    def __init__(self):
        number = next(_NUMBERS)
        self.uid, self._suffix, self._present = (
            900_000_000 + os.getpid() * 100 + number,
            f"{os.getpid()}-{number}",
            None,
        )

    def create(self, server, name, uid_offset=0):
        self._present = name = f"{name}-{self._suffix}"
        uid = str(self.uid + uid_offset * 50)
        shutil.rmtree(server.home.parent / name, ignore_errors=True)
        change_accounts("useradd", "--no-log-init", "--no-user-group", "--no-create-home", "--uid", uid, name)
        return Member(server, pwd.getpwnam(name))

    def delete(self):
        change_accounts("userdel", "--force", self._present)

    def close(self):
        with suppress(KeyError):
            pwd.getpwnam(self._present or "")
            self.delete()


@pytest.fixture
def accounts():
    accounts = Accounts()
    yield accounts
    accounts.close()
