"""A database that an earlier release wrote opens whole."""

import getpass
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rota.model.people import AuditEntry
from rota.model.runs import Run
from rota.server.core.store.records import LAYOUTS, dump, load
from rota.server.core.store.tables import REVISION


@pytest.fixture
def earlier(lab):
    """The lab's database, whose one person is whoever runs the tests."""
    script = Path(__file__).with_name("b7b7407.sql").read_text()
    script = script.replace('"account":"root","uid":0', f'"account":"{getpass.getuser()}","uid":{os.geteuid()}')
    with closing(sqlite3.connect(lab.home / "rota.db")) as database:
        database.executescript(script)
        yield database


def within(old, new):
    """What `new` has of the fields of `old`."""
    if isinstance(old, dict):
        return {name: within(old[name], new[name]) for name in old.keys() & new.keys()}
    return [within(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_every_field_of_every_record_is_read_as_it_was_written(earlier):
    kinds = {layout.kind: kind for kind, layout in LAYOUTS.items()} | {"run": Run, "audit": AuditEntry}
    tables = "kind, document FROM settings", "'run', document FROM runs", "'audit', document FROM audit"
    rows = [row for table in tables for row in earlier.execute(f"SELECT {table}")]
    assert len({kind for kind, _ in rows}) == 10
    for kind, document in rows:
        written = json.loads(document)
        assert within(written, json.loads(dump(load(kinds[kind], document)))) == written


def test_a_server_takes_it_over_with_its_history_books_rules_and_queue(lab, earlier):
    states = [(run["name"], run["state"]) for run in lab.json("ls", "--all")]
    assert states == [
        *[("trained", "completed"), ("broke", "failed"), *[("many", "completed")] * 3],
        *[("held", "pending"), ("next", "pending")],
    ]
    assert earlier.execute("SELECT version_num FROM alembic_version").fetchall() == [(REVISION,)]
    assert [each["cost"] for each in lab.json("usage", "--project", "atlas")] == [lab.show(1000)["cost"]] == [2.132712]
    assert lab.json("credits")["available"] == 497.867288
    assert "For training" in lab("get", "--yaml", "-t", "compute", "-n", "big").stdout
    assert "for the deadline" in lab("audit").stdout
    assert "2 GPU-equivalents" in lab("submit", "--gpus", 3, "--", "true", status=None).stderr

    lab("release", 1005)
    assert lab.finish(1006)["state"] == "completed"
    assert lab.logs(1005) == "hello from held\n"
    assert lab.json("credits")["available"] < 497.867288
    assert lab.submit("--hold", "--", "true") == 1007
