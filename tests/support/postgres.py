"""A real PostgreSQL of the tests' own, which listens only on a socket in its folder."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.support.lab import until

PASSWORD = "open-sesame"


class PostgresServer:
    def __init__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not (initdb := shutil.which("initdb") or (debian and debian[-1])):
            pytest.skip("needs PostgreSQL's initdb")
        self._programs = Path(initdb).parent
        self.folder = Path(tempfile.mkdtemp(prefix="rota-postgres-"))
        self._options = {"cwd": self.folder, "stdout": subprocess.DEVNULL}
        (self.folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            nobody = pwd.getpwnam("nobody")
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = ["--username=rota", "--pwfile=password", "--auth=password", "--encoding=UTF8", "--no-locale"]
        subprocess.run([initdb, "--no-sync", *options, "data"], check=True, **self._options)
        self._process = None

    def url(self, database="postgres", password=PASSWORD):
        return f"postgresql://rota:{password}@/{database}?host={self.folder}"

    def new_database(self, options=""):
        name = f"rota_{secrets.token_hex(4)}"
        self.execute(self.url(), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def execute(self, url, statement):
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    def start(self):
        if not self._process:
            command = [self._programs / "postgres", "-D", "data", "-k", self.folder, "-h", "", "-F"]
            self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._options)
            until(self._answers)

    def crash(self):
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    @contextmanager
    def frozen(self):
        """Suspend the server, as if the network dropped everything: connections stay open, and nothing answers."""
        first = psutil.Process(self._process.pid)
        first.suspend()
        others = first.children()
        try:
            for process in others:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in (*others, first):
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def close(self):
        self.crash()
        shutil.rmtree(self.folder)

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL did not start"
        with suppress(psycopg.OperationalError):
            return self.execute(self.url(), "SELECT 1")
