"""A real root server, and the real Unix users who share it."""

import os

from tests.support.lab import FOUR_GPUS, Caller, Lab, until

# This config ends in [server], so a test can add to that section.
SHARED = FOUR_GPUS + 'shared = true\nlisten = "127.0.0.1:0"\n'


class Member(Caller):
    """A Unix user with a folder that only they can enter. Rota knows them by `name`, which is not plain "bob"."""

    def __init__(self, server, user):
        folder = server.home.parent / user.pw_name
        folder.mkdir(mode=0o700)
        os.chown(folder, user.pw_uid, user.pw_gid)
        super().__init__(server.home, folder, server.bin_folder, user)
        self.name = user.pw_name

    def token(self, *options):
        return self("token", "create", *options).stdout.strip()

    def job_token(self):
        """Start a job that runs until it is cancelled, and return its id and its token."""
        run = self.submit("--", "sh", "-c", "cat $ROTA_TOKEN_FILE; exec sleep 1000")
        return run, until(lambda: self.logs(run))


class Shared(Lab):
    """A shared server with three users. Calling it runs a command as root, and only root's commands start it."""

    def __init__(self, folder, bin_folder, users):
        for name in ("home", "work"):
            (folder / name).mkdir()
        super().__init__(folder / "home", folder / "work", bin_folder)
        self.bin_folder = bin_folder
        self.alice, self.bob, self.carol = (Member(self, users[name]) for name in ("alice", "bob", "carol"))
        self.configure(SHARED)

    def add_users(self):
        self("user", "add", self.alice.name, "--admin")
        self("user", "add", self.bob.name)
        self("user", "add", self.carol.name)
        return self

    @property
    def url(self):
        return self.json("server", "status")["url"]

    def restart(self, config):
        self("server", "stop")
        self.configure(config)("server", "start")
