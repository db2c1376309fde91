"""Task files, sweeps and reported metrics, on a real server."""

import json
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest

import rota
from rota.model.samples import Reported
from rota.node.spool import Spec, Spool
from rota.node.supervisor.metrics import METRICS, Metrics, parse
from tests.support.lab import until

TRAIN = """\
import rota

given = rota.parameters()
assert (given["rate"], given["depth"]) != (0.01, 1), "this would have been the best"
for step in range(given["epochs"]):
    rota.report({"eval/loss": abs(given["rate"] - 0.01) + given["depth"] + step - 1}, step=step)
"""
SWEEP = f"""\
name: tune
run: {sys.executable} train.py
resources: {{accelerators: 1}}
parameters: {{epochs: 2, rate: 5}}
sweeps:
  sweep_config: {{rate: [0.5, "1e-2", 0.25], depth: [1, 2]}}
  sweep_metric: eval/loss
"""


def test_a_sweep_runs_its_grid_within_the_limits_and_finds_the_known_best(lab):
    (lab.folder / "train.py").write_text(TRAIN)
    (lab.folder / "task.yaml").write_text(SWEEP)
    lab("limits", "set", "--default", "gpueq=1")
    ended = lab.finish(sweep := lab.submit("--env", "ROTA_PARAMETERS=not JSON", "task.yaml"))
    assert f"5 completed, 1 failed. The best trial is {sweep}_4" in ended["reason"]
    trials = sorted((run["started_at"], run["ended_at"]) for run in lab.json("ls", "--all") if run["array_id"])
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(trials))

    lab.kill_server()
    found = lab.json("sweep", sweep)
    assert [each["score"] for each in found["trials"]] == pytest.approx([1.49, 2.49, None, 2, 1.24, 2.24])
    assert found["best"]["parameters"] == {"rate": 0.25, "depth": 1}
    assert f"The best is {sweep}_4, with the lowest eval/loss: rate=0.25 depth=1" in lab("sweep", sweep).stderr
    with rota.Client(home=lab.home) as client:
        assert [each["step"] for each in client.metrics(f"{sweep}_4")["metrics"]["eval/loss"]] == [0, 1]
        assert client.sweep(sweep) == found

    (lab.folder / "task.yaml").write_text(lab("template", "task").stdout.replace("better: true", "better: false"))
    assert "The best trial is 1007_0" in lab.finish(lab.submit("task.yaml"))["reason"]


def test_a_task_has_its_source_setup_and_secrets_and_stops_if_its_setup_fails(lab):
    (source := lab.folder / "a repo/src").mkdir(parents=True)
    (source / "main.sh").write_text('echo "$KEY $MADE $1"')
    git = "git init -qb work && git add . && git -c user.name=a -c user.email=a@example.org commit -qm first"
    lab.execute("sh", "-c", git, cwd=source.parent)
    lab("secret", "set", "TOKEN", stdin="s3cret")
    task = {
        "name": "cloned",
        "envs": {"KEY": "Bearer {{secret.TOKEN}}"},
        "setup": "export MADE=made",
        "run": "sh main.sh {{size}}",
        "parameters": {"size": {"type": "int", "default": "1e3"}},
        "github_repo_url": source.parent.as_uri(),
        "github_repo_dir": "src",
        "github_repo_branch": "work",
    }
    (lab.folder / "task.yml").write_text(json.dumps(task))
    assert lab("run", "task.yml").stdout == "Bearer s3cret made 1000\n"
    (lab.folder / "task.yml").write_text(json.dumps(task | {"setup": "(exit 7)\ntrue"}))
    failed = lab("run", "task.yml", status=7)
    assert (failed.stdout, "run was not started" in failed.stderr) == ("", True)


def test_a_job_reports_by_appending_to_a_file_and_is_seen_while_it_runs(lab):
    gate = lab.gate()
    first = """printf 'loss=2 step=1 progress=40%%\\r\\nnonsense\\n' >> $ROTA_METRICS; """
    *shell, wait = gate.command("""printf '{"loss": NaN, "note": "text", "step": 2}' >> $ROTA_METRICS""")
    run = lab.submit(*shell, first + wait)
    until(lambda: lab.json("metrics", run)["progress"] == 40)
    assert ["Progress", "40%"] in map(str.split, lab("show", run).stdout.splitlines())
    gate.open()
    lab.finish(run)
    (name, points), *others = lab.json("metrics", run)["metrics"].items()
    assert (name, [(each["step"], each["value"]) for each in points], others) == ("loss", [(1, 2), (2, None)], [])
    assert "'nonsense'" in lab.logs(run)
    assert lab("metrics", run).stdout.splitlines()[2].split() == ["loss", "nan", "2", "▁!"]
    lab("sweep", run, status=4)


@pytest.mark.parametrize(
    ("line", "values"),
    [
        (b'\xef\xbb\xbf{"a": "1e-3", "b": [1], "c": null}\r', {"a": 0.001}),
        (b"eval/loss=0.5, epoch=3", {"eval/loss": 0.5, "epoch": 3}),
        (b"a=inf", {"a": None}),
        (b"  ", {}),
    ],
)
def test_a_reported_line_gives_its_numbers(line, values):
    assert parse(line) == values


def test_a_flood_of_reports_takes_little_room_and_the_last_is_kept(tmp_path):
    spec = Spec("1.1", [], "/", {"ROTA_SWEEP_METRIC": "n"})
    metrics = Metrics(SimpleNamespace(after=lambda *_: None), Spool(str(tmp_path)), spec, lambda: None, print)
    metrics.open()
    with open(spec.environment["ROTA_METRICS"], "a") as file:
        file.writelines(f"n={n} {'x' * 99}=1\n" for n in range(60_001))
    assert metrics.finish() == 60_000
    copy = (tmp_path / METRICS).read_bytes()
    points = Reported.read([b'[1e99,{"n":1}]\n[1,{"n":"a"}]\n7\n', copy, b'[1,{"n'], 3).series["n"]
    assert (len(copy) < 3 << 20, len(points), points[0].value, points[-1].value) == (True, 3, 0, 60_000)
