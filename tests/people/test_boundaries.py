"""Real Unix users of one root server, kept apart."""

import os

import psutil

from tests.support import needs
from tests.support.http import status_of
from tests.support.lab import alive, until


def test_a_job_runs_as_its_owner_whoever_they_claim_to_be(shared):
    alice, bob = shared.alice, shared.bob
    claims = {"USER": alice.name, "LOGNAME": alice.name, "SUDO_USER": alice.name, "HOME": alice.user.pw_dir}
    assert bob.json("server", "status", env=claims)["user"] == bob.name
    assert bob("run", "--gpus", 1, "--", "id", env=claims).stdout == bob.execute("id").stdout
    assert bob("run", "--", "grep", "CapPrm", "/proc/self/status").stdout.split() == ["CapPrm:", "0" * 16]

    assert "Only an admin" in bob("token", "create", "--user", alice.name, status=5).stderr
    assert "Only an admin" in bob("user", "set", bob.name, "--account", "root", status=5).stderr
    url = shared.url
    assert status_of(url, "POST /v1/runs", bob.token(), {"command": ["id"], "user": alice.name}) == 400
    assert status_of(url, "GET /v1/server", headers={"X-Forwarded-For": "unix:0"}) == 401


def test_a_user_sees_that_anothers_job_runs_but_cannot_read_or_steer_it(shared):
    bob, carol = shared.bob, shared.carol
    (bob.folder / "job.sh").write_text("echo $$ hush; exec sleep 1000\n")
    run = bob.submit("--env", "SECRET=hush", "job.sh", "hush")
    pid = int(until(lambda: bob.logs(run)).split()[0])

    assert (carol.show(run)["user"], carol.show(run)["state"]) == (bob.name, "running")
    assert "hush" not in carol("show", run, "--json").stdout + carol("ls", "--all", "--json").stdout
    for command in ("logs", "cancel", "hold", "release", "requeue"):
        assert f"is {bob.name}'s" in carol(command, run, status=5).stderr
    assert status_of(shared.url, f"POST /v1/runs/{run}/signal?number=9", carol.token()) == 403
    assert status_of(shared.url, "POST /v1/runs/batch/cancel", carol.token(), [str(run)]) == 200
    carol("run", "--", "sh", "-c", f"kill -9 {pid} || cat /proc/{pid}/environ", status=1)
    bob("run", "--", "sh", "-c", f"kill -9 {shared.supervisor(run)}", status=1)
    assert (alive(pid), bob.show(run)["state"]) == (True, "running")

    assert "hush" in shared.alice.logs(run)
    shared.alice("cancel", run)
    assert f"Cancelled by {shared.alice.name}" in bob.reach(run, "cancelled")["reason"]


def test_the_servers_files_are_closed_to_users_but_for_their_own_jobs_token_and_script(shared):
    bob, carol = shared.bob, shared.carol
    (bob.folder / "job.sh").write_text("echo hush | tee $ROTA_WORKSPACE/notes; exec sleep 1000\n")
    run = bob.submit("job.sh")
    until(lambda: bob.logs(run))
    paths = [shared.home, *shared.home.rglob("*")]

    def open_to(user, test):
        found = user.execute("sh", "-c", f'for path; do if {test}; then echo "$path"; fi; done', "sh", *paths)
        return {os.path.relpath(path, shared.home) for path in found.stdout.splitlines()}

    readable, writable = '[ -f "$path" -a -r "$path" ]', '[ -w "$path" ]'
    assert {path for path in open_to(carol, readable) if not path.startswith("supervisor-")} == {"config.toml"}
    assert open_to(carol, writable) == {"socket"}
    workspace = f"workspaces/users/{bob.user.pw_uid}"
    his = {
        *(f"spool/{run}.1/{name}" for name in ("token", "script/job.sh", "steps", "reported")),
        workspace,
        f"{workspace}/notes",
    }
    his |= {f"scratch/{run}", f"scratch/{run}/.tmp", f"artifacts/{bob.user.pw_uid}/{run}"}
    assert open_to(bob, writable) == {"socket", *his}


def test_a_link_takes_a_user_nowhere_that_they_could_not_go(shared):
    bob, vault = shared.bob, shared.home.parent / "vault"
    vault.mkdir(mode=0o700)
    (treasure := vault / "treasure").write_text("echo untouched\n")
    before = [(path.stat().st_uid, path.stat().st_mode) for path in (vault, treasure)]

    # In place of all that the server writes for this attempt, and for the next.
    plant = f"""
        spool=$(dirname $ROTA_TOKEN_FILE)
        for name in log log.stderr status outcome token; do ln -sf {treasure} $spool/$name && echo planted; done
        ln -s {vault} ${{spool%.*}}.2 && echo planted
        rmdir $ROTA_WORKSPACE && ln -s {vault} $ROTA_WORKSPACE && echo planted
        ln -sfn {vault} $ROTA_WORKSPACE/link; echo tried; exit 1
    """
    run = bob.submit("--retries", 1, "--", "sh", "-c", plant)
    assert bob.finish(run)["restarts"] == 1
    assert (bob.logs(run).count("tried"), bob.logs(run).count("planted")) == (2, 0)

    # A folder that is swapped for a link between the submit and the start.
    bob.execute("mkdir", "project")
    run = bob.submit("--hold", "--", "touch", "made", cwd=bob.folder / "project")
    bob.execute("sh", "-c", f"rmdir project; ln -s {vault} project; ln -s {treasure} job.sh")
    bob("release", run)
    assert "cannot be entered: Permission denied" in bob.reach(run, "failed")["reason"]
    assert "Permission denied" in bob("submit", "job.sh", status=2).stderr

    assert (os.listdir(vault), treasure.read_text()) == (["treasure"], "echo untouched\n")
    assert [(path.stat().st_uid, path.stat().st_mode) for path in (vault, treasure)] == before


def test_a_jobs_token_acts_as_its_owner_but_never_as_an_admin_and_dies_with_its_attempt(shared):
    alice = shared.alice
    assert "A job never acts as one" in alice("run", "--", "rota", "team", "add", "mine", status=5).stderr
    assert "cannot make a token" in alice("run", "--", "rota", "token", "create", status=5).stderr
    child = int(alice("run", "--", "rota", "submit", "--hold", "--", "true").stdout)
    assert alice.show(child)["user"] == alice.name
    assert "ROTA_TOKEN=" not in alice("run", "--", "env", env={"ROTA_TOKEN": alice.token()}).stdout

    run, first = alice.job_token()
    shared.kill_server()
    shared("server", "start")
    url = shared.url
    assert status_of(url, "GET /v1/server", first) == 200
    alice("requeue", run)
    second = until(lambda: alice.logs(run).removeprefix(first))
    assert [status_of(url, "GET /v1/server", token) for token in (first, second)] == [401, 200]
    alice("cancel", run)
    alice.finish(run)
    assert status_of(url, "GET /v1/server", second) == 401


@needs.program("setpriv")
def test_jobs_run_from_a_home_that_root_cannot_read(shared):
    """As on NFS with root_squash: the server lacks the capabilities by which root passes over files' modes."""
    bob, squashed = shared.bob, ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    shared.execute(*squashed, "ls", bob.folder, status=2)
    shared("server", "stop")
    shared.execute(*squashed, shared.program, "server", "start")

    bob.execute("sh", "-c", "echo 'cat input | tee output' > job.sh; echo data > input")
    run = bob.submit("--gpus", 1, "job.sh")
    bob.reach(run, "completed")
    assert (bob.logs(run), (bob.folder / "output").stat().st_uid) == ("data\n", bob.user.pw_uid)


def test_a_personal_server_serves_nobody_else_on_any_port(rootless, unix_users):
    status = rootless.json("server", "start")
    assert "serves only its owner" in rootless("user", "add", unix_users["bob"].pw_name, status=3).stderr

    ports = [each.laddr for each in psutil.Process(status["pid"]).net_connections() if each.status == "LISTEN"]
    proxy = f"http://127.0.0.1:{(rootless.home / 'proxy.port').read_text()}"
    assert {ip for ip, _ in ports} <= {"127.0.0.1", "::1"}
    assert {f"http://127.0.0.1:{port}" for _, port in ports} == {status["url"], proxy}
    assert status_of(status["url"], "GET /") == 303  # to the page that asks for a link
    for path in ("/openapi.json", "/metrics", "/v1/server", "/v1/runs"):
        assert (status_of(status["url"], f"GET {path}"), status_of(proxy, f"GET {path}")) == (401, 404)
    assert status_of(status["url"], "GET /v1/runs", rootless("token", "create").stdout.strip()) == 200


def test_others_see_that_a_run_failed_but_not_the_program_that_it_named(shared):
    run = shared.bob.submit("--name", "x", "--", "/secret/program")
    assert "/secret/program" in shared.bob.finish(run)["reason"]
    assert "secret" not in str(shared.carol.show(run))
