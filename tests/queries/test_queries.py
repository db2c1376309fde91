import json
import signal
import socket

import psutil
import pytest

from rota.server.features.queries.query_engine import open_database
from tests.services.served import apply
from tests.support.lab import until

ENDLESS = "SELECT sum(hash(range)) FROM range(1_000_000_000_000)"


def engines(caller):
    return [run for run in caller.json("ls") if run["kind"] == "service"]


def test_files_in_the_workspace_are_read_and_printed_in_each_form(one_lab):
    lab = one_lab
    lab("run", "--", "sh", "-c", r"""printf 'model,loss\n"a, b",0.5\né,\n' > "$ROTA_WORKSPACE/runs.csv" """)
    lab("query", "COPY (FROM 'runs.csv') TO 'runs.parquet'")
    (engine,) = engines(lab)
    assert lab.json("query", "FROM '*.parquet'") == [{"model": "a, b", "loss": 0.5}, {"model": "é", "loss": None}]
    assert lab("query", "--csv", "FROM 'runs.csv'").stdout == 'model,loss\n"a, b",0.5\né,\n'
    assert lab("query", "FROM 'runs.csv';").stdout == "model  loss\na, b   0.5\né      NULL\n"
    assert lab("query", "SELECT chr(27) || 'x' AS a").stdout == "a\n\\x1bx\n"
    assert lab.json("query", 'SELECT \'nan\'::DOUBLE AS "a""b"') == [{'a"b': None}]
    assert lab.json("query", "FROM 'runs.csv' WHERE false") == []

    script = "\ufeff-- a note\r\nCREATE TABLE t AS SELECT 1 AS a;\r\nFROM t;\r\n"
    assert lab.json("query", "-f", "-", stdin=script) == [{"a": 1}]
    assert "t does not exist" in lab("query", "FROM t", status=2).stderr
    assert "is in your workspace" in lab("query", "FROM 'here.csv'", status=2).stderr
    assert "syntax error" in lab("query", "SELEC 1", status=2).stderr
    assert "no query" in lab("query", " ; ", status=2).stderr
    assert "no cluster 'nope'" in lab("query", "--cluster", "nope", "SELECT 1", status=4).stderr
    late = "SELECT CASE WHEN range < 500_000 THEN range ELSE error('too late') END FROM range(600_000)"
    assert "too late" in lab("query", "--csv", late, status=2).stderr

    lab.kill_server()
    lab("query", "SELECT 1")
    assert [each["id"] for each in engines(lab)] == [engine["id"]]

    lab("cancel", engine["id"])
    lab.finish(engine["id"])
    assert engines(lab) == []
    assert lab.json("query", "SELECT 1 AS a") == [{"a": 1}]


def test_a_result_streams_and_a_query_ends_with_its_caller(one_lab):
    lab = one_lab
    lab("query", "SELECT 1")
    process = next(
        each for each in psutil.Process(lab.supervisor(engines(lab)[0]["id"])).children(recursive=True)[::-1]
    )

    def working():
        return process.cpu_percent(0.3) > 5

    with lab.start("query", "--csv", "FROM range(1_000_000_000_000)") as reading:
        assert [reading.stdout.readline() for _ in range(3)] == ["range\n", "0\n", "1\n"]
        assert lab.json("query", "SELECT 2 AS a") == [{"a": 2}]
        reading.stdout.close()
        assert reading.wait(60) == 141
    until(lambda: not working())
    with lab.start("query", ENDLESS) as waiting:
        until(working)
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait(60) == 130
    until(lambda: not working())
    assert lab.json("query", "SELECT 3 AS a") == [{"a": 3}]


def test_a_query_reaches_no_other_file_and_no_host_and_fetches_no_extension(one_lab):
    lab = one_lab
    names = "enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions"
    settings = lab.json("query", "SELECT " + ", ".join(f"current_setting('{name}') AS {name}" for name in names))
    assert settings == [dict.fromkeys(names, False)]

    (outside := lab.folder / "outside.csv").write_text("a\n1\n")
    assert "only your workspace" in lab("query", f"FROM '{outside}'", status=5).stderr
    assert "locked" in lab("query", "SET enable_external_access = true", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as host:
        url = f"http://127.0.0.1:{host.getsockname()[1]}"
        for sql in (f"INSTALL httpfs FROM '{url}'", f"FROM '{url}/a.parquet'", "LOAD httpfs"):
            assert lab("query", sql, status=None).returncode in (2, 5)
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


def test_an_engine_follows_its_cluster_and_goes_when_idle(one_lab):
    lab = one_lab
    assert "not for queries" in apply(lab, "cluster", "small", {"compute": "runnable-default"}, status=3).stderr
    assert "no depot 'nope'" in apply(lab, "cluster", "small", {"minerva": {"depots": ["nope"]}}, status=2).stderr
    for cpus, idle in ((99, "1h"), (2, "1h"), (1, "1s")):
        engine = {"resources": {"limits": {"cpu": cpus, "memory": "1Gi"}}, "idleTimeout": idle}
        apply(lab, "cluster", "small", {"minerva": engine})
        asked = lab("query", "--json", "SELECT current_setting('threads') AS n", status=3 if cpus == 99 else 0)
        assert "can never fit" in asked.stderr if cpus == 99 else json.loads(asked.stdout) == [{"n": cpus}]
    until(lambda: not [each for each in engines(lab) if each["name"] == "small"])
    lab("delete", "-t", "cluster", "-n", "small")


def test_parquet_in_a_real_bucket_is_read_only_by_those_who_may(shared, minio, tmp_path):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    made = open_database(str(tmp_path), [], 1, 1 << 28)
    made.execute("COPY (SELECT range AS n FROM range(1000)) TO ?", [str(tmp_path / "n.parquet")])
    bucket = minio.new_bucket()
    bucket["exports/n.parquet"] = (tmp_path / "n.parquet").read_bytes()
    bucket.add_to(shared, "results", "--user", bob.name)
    apply(alice, "depot", "results", {"bucket": "results", "path": "exports"})
    apply(alice, "cluster", "analytics", {"minerva": {"depots": [{"address": "dataos://results"}]}})

    total = "SELECT sum(n) AS total FROM '/depots/results/*.parquet'"
    assert bob.json("query", total) == [{"total": 499500}]
    assert "Read-only" in bob("query", "COPY (SELECT 1) TO '/depots/results/new.csv'", status=2).stderr
    bob("query", "COPY (SELECT 1 AS a) TO 'mine.csv'")
    carol("query", total, status=5)
    carol("query", "FROM 'mine.csv'", status=2)

    bucket.add_to(shared, "results", "--replace", "--user", carol.name)
    bob("query", total, status=5)
    assert carol.json("query", total) == [{"total": 499500}]
    assert "in use by cluster analytics" in alice("delete", "-t", "depot", "-n", "results", status=3).stderr
    runs = [each["id"] for each in shared.json("ls", "--all")]
    alice("delete", "-t", "cluster", "-n", "analytics")
    shared("wait", *runs, status=None)
