"""`rota storage`, the limit `storage`, and removing logs."""

from rota import Client
from tests.support.console import ConsoleClient
from tests.support.lab import FOUR_GPUS, until

MIB = 1 << 20


def write(megabytes, path):
    return f"head -c {megabytes}M /dev/zero > {path}"


def megabytes(share):
    return {kind: share[kind]["bytes"] // MIB for kind in ("logs", "outputs", "scratch", "workspace", "volumes")}


def test_each_person_sees_their_own_use_and_an_admin_everyones_largest_first(shared):
    bob, carol, gate = shared.bob, shared.carol, shared.bob.gate()
    shared("team", "add", "vision")
    for member in (bob, carol):
        shared("user", "set", member.name, "--team", "vision")
    parts = (write(1, "/dev/stdout"), write(2, "$ROTA_OUTPUTS/a"), write(3, "$ROTA_SCRATCH/a"), write(4, "/team/bob"))
    run = bob.submit("--", "sh", "-c", "; ".join([*parts, "ln -s /usr $ROTA_OUTPUTS/link", gate.command()[-1]]))
    carol("run", "--", "sh", "-c", write(5, "/team/carol") + "; ln /team/carol /team/again")
    carol("volume", "create", "cache", "--size", "16M")
    until(lambda: gate.starts)

    (own,) = bob.json("storage")
    assert megabytes(own) == {"logs": 1, "outputs": 2, "scratch": 3, "workspace": 4, "volumes": 0}
    assert (own["outputs"]["files"], own["largest_runs"][0]["run"]) == (2, run)
    first, second, *_ = shared.alice.json("storage")
    assert (first["user"], second["user"]) == (carol.name, bob.name)
    assert megabytes(first) == {"logs": 0, "outputs": 0, "scratch": 0, "workspace": 5, "volumes": 16}
    assert shared("storage").stdout.splitlines()[1].split()[:2] == [carol.name, "21M"]
    bob("storage", "--user", carol.name, status=5)
    assert carol.name not in bob("doctor", status=None).stdout


def test_over_the_limit_work_is_warned_stopped_held_and_refused_until_space_is_freed(shared):
    bob = shared.bob
    shared("limits", "set", "--default", "storage=4M")
    waiting, other = bob.submit("--hold", "--", "true"), shared.carol.submit("--", "sleep", "600")
    run = bob.submit("--", "sh", "-c", write(5, "$ROTA_OUTPUTS/a") + "; sleep 600")
    until(lambda: "unless space is freed" in bob.show(run)["reason"])
    assert "the limit is 4M (storage" in bob("submit", "--", "true", status=3).stderr
    bob("release", waiting, status=None)
    until(lambda: "rota artifacts remove" in bob.show(waiting)["reason"])
    assert next(each for each in bob.json("limits") if each["key"] == "storage")["used"] >= 5 * MIB

    ended = bob.finish(run)
    assert (ended["state"], ended["reason"][:29]) == ("failed", "Stopped at the storage limit.")
    assert "rota: Warning" in bob.logs(run)
    assert shared.show(other)["state"] == "running"
    bob("artifacts", "remove", "--yes", run)
    bob("run", "--", "true")


def test_a_run_that_frees_space_after_its_warning_goes_on(lab):
    lab("limits", "set", "--default", "storage=4M")
    gate = lab.gate()
    script = write(5, "$ROTA_SCRATCH/a") + "; " + gate.command("rm $ROTA_SCRATCH/a; sleep 600")[-1]
    run = lab.submit("--", "sh", "-c", script)
    until(lambda: "unless space is freed" in lab.show(run)["reason"])
    gate.open()
    until(lambda: "unless space is freed" not in lab.show(run)["reason"])
    assert lab.show(run)["state"] == "running"


def test_only_its_owner_or_an_admin_removes_a_log_and_only_once_it_has_ended(shared):
    bob = shared.bob
    own, for_admin, running = (bob.submit("--", "sh", "-c", f"echo said; {end}") for end in (":", ":", "sleep 600"))
    bob("wait", own, for_admin)
    shared.carol("logs", "remove", "--yes", own, status=5)
    shared.carol("logs", "remove", "--yes", "--all", "--user", bob.name, status=5)
    assert "has not ended" in bob("logs", "remove", "--yes", running, status=3).stderr
    assert "--yes" in bob("logs", "remove", own, status=2).stderr
    assert bob.logs(own) == "said\n"

    assert bob.json("logs", "remove", "--yes", own)["runs"] == 1
    shared.alice("logs", "remove", "--yes", for_admin)
    for run in (own, for_admin):
        assert "has been removed" in bob("logs", run, status=None).stderr
    assert "logs remove" in shared("audit").stdout


def test_an_empty_log_leaves_no_file_and_is_not_taken_for_a_removed_one(lab):
    lab("wait", array := lab.submit("--array", "1-3", "--", "true"))
    until(lambda: not any((lab.home / "spool").iterdir()))
    lab("logs", "remove", "--yes", array)
    assert lab.logs(f"{array}_1") == ""
    assert [path for name in ("logs", "scratch", "samples") for path in (lab.home / name).rglob("*")] == []


def test_logs_are_removed_by_array_by_age_or_all_at_once(lab):
    array, single = lab.submit("--array", "1-3", "--", "echo", "task"), lab.submit("--", "echo", "single")
    lab("wait", array, single)
    until(lambda: not any((lab.home / "spool").iterdir()))
    assert lab.json("logs", "remove", "--yes", array)["runs"] == 3
    with Client(home=lab.home) as client:
        assert client.remove_logs(older_than="1d") == 0
        assert client.remove_logs() > 0
        assert [share.logs.files for share in client.storage()] == [0]


def test_the_console_shows_the_use_and_removes_a_log(lab):
    lab("wait", run := lab.submit("--", "sh", "-c", write(2, "/dev/stdout")))
    console = ConsoleClient.of(lab)
    until(lambda: f"Remove log of run {run}" in console.read("/storage"))
    assert "Removed the logs of 1 run, 2M." in console.do("/logs/remove", {"run": run, "back": "/storage"})
    assert "has been removed" in console.get(f"/runs/{run}/log/whole").text


def test_keep_logs_leaves_nothing_behind(lab):
    lab.configure(FOUR_GPUS + 'keep_logs = "1s"\n')
    lab("wait", run := lab.submit("--", "sh", "-c", "echo said; echo loss=1 >> $ROTA_METRICS"))
    (samples := lab.home / "samples/1").mkdir(parents=True, exist_ok=True)
    (samples / f"{run}.json").write_text("[]")
    until(lambda: not any((lab.home / "spool").iterdir()))
    assert until(lambda: not [*lab.home.glob("logs/[0-9]*"), *lab.home.glob("samples/*")])
