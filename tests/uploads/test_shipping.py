"""Shipping, on the local engine: from a client on another machine, and with --ship from one on the server's."""

import hashlib
import os
import pty
import time
from contextlib import suppress

import psutil
import pytest

from rota import Client
from tests.support.folders import texts, write
from tests.support.http import connect
from tests.support.lab import until
from tests.support.laptops import laptop_of

ODD = os.fsdecode(b"-odd \n\xff$(name)")


@pytest.fixture
def laptop(lab):
    return laptop_of(lab)


def stored_uploads(lab):
    return list((lab.home / "parcels").glob("*/*"))


def gate_beside(lab):
    """Its files are not in the folder that is shipped."""
    return lab.gate("../gate")


def test_a_run_from_another_machine_works_in_a_copy_and_its_outputs_come_back(laptop):
    left_out = {".gitignore": "*.log\n", "old.log": "", ".git/HEAD": "", "env/pyvenv.cfg": "", "env/bin/python": ""}
    write(laptop.folder, {"go.sh": "#!/bin/sh\ncat link\n", "src/data": "sent\n", ODD: "odd", **left_out})
    (laptop.folder / "go.sh").chmod(0o750)
    (laptop.folder / "link").symlink_to("src/data")
    job = "ls -A | tail -n 4; ./go.sh; stat -c %a go.sh; echo $MINE$GIVEN; mkdir out; cp ./-odd* out; ln -s out last"
    job += "; echo changed > src/data; rm go.sh; touch new.log"
    result = laptop("run", "--env", "GIVEN=given", "--", "sh", "-c", job, env={"MINE": "inherited"}, errors="replace")
    assert (result.stdout.split(), result.stderr) == (
        [".gitignore", "go.sh", "link", "src", "sent", "750", "given"],
        "",
    )
    found = texts(laptop.folder)
    assert (found[f"out/{ODD}"], found["src/data"], found["new.log"]) == ("odd", "changed\n", "")
    assert os.readlink(laptop.folder / "last") == "out"
    assert "go.sh" in found


def test_fetch_brings_a_failed_jobs_outputs_and_slurm_log_only_where_it_is_told(laptop, tmp_path):
    write(laptop.folder, {"job.sh": "#!/bin/sh\ncd $SLURM_SUBMIT_DIR; echo $A$B$C; echo 1 > made; exit 3\n"})
    options = ["--parsable", "--export=ALL,A,B=b", "-o", laptop.folder / "logs/%j.out"]
    run = int(laptop("sbatch", *options, "job.sh", env={"A": "a", "C": "c"}).stdout)
    assert laptop.finish(run)["reason"] == f"Exited with status 3. `rota fetch {run}` brings its outputs."
    assert "--to FOLDER" in laptop("fetch", run, cwd=tmp_path, status=2).stderr
    assert laptop.json("fetch", run) == laptop.json("fetch", run) == ["made", f"logs/{run}.out"]
    laptop("fetch", run, "--to", tmp_path / "else")
    assert texts(tmp_path / "else") == {"made": "1\n", f"logs/{run}.out": "ab\n"}
    assert len(texts(laptop.folder)) == 3


def test_an_array_shares_one_upload_and_no_task_overwrites_another(lab, laptop):
    write(lab.folder, {"tools/main.py": "import part\n", "tools/part.py": "import os\n"})
    with (lab.folder / "tools/part.py").open("a") as file:
        file.write(
            "index = os.environ['ROTA_ARRAY_INDEX']\nfor name in index, 'same.txt': open(name, 'w').write(index)"
        )
    array = laptop.submit("--array", "0-1%1", "tools/main.py")
    assert laptop.finish(array)["state"] == "completed"
    laptop.submit("--hold", "--", "true")
    assert len(stored_uploads(lab)) == 1
    laptop("fetch", array)
    made = {name: text for name, text in texts(lab.folder).items() if "tools" not in name}
    assert made == {"0": "0", "1": "1", "same.txt": "0", f"same.rota-{array + 2}.txt": "1"}
    until(lambda: not [*(lab.home / "shipped").iterdir(), *(lab.home / "trash").iterdir()])


def test_what_changed_since_the_submit_is_kept_and_a_server_restart_loses_nothing(lab):
    write(lab.folder, {"both.txt": "sent", "jobs.txt": "sent", "mine.txt": "sent", "data": "", ".gitignore": "data"})
    gate = gate_beside(lab)
    run = lab.submit("--ship", *gate.command("for name in both.txt jobs.txt data; do printf job > $name; done"))
    supervisor = until(lambda: gate.starts and lab.supervisor(run))
    write(lab.folder, {"both.txt": "mine", "mine.txt": "mine"})
    lab.kill_server()
    gate.open()
    until(lambda: not psutil.pid_exists(supervisor) or psutil.Process(supervisor).status() == "zombie")
    assert f"'both.rota-{run}.txt', 'data.rota-{run}'" in lab.finish(run)["reason"]
    mine = {"both.txt": "mine", "mine.txt": "mine", "data": "", ".gitignore": "data"}
    assert texts(lab.folder) == {**mine, "jobs.txt": "job", f"both.rota-{run}.txt": "job", f"data.rota-{run}": "job"}
    assert "were put in" in lab("fetch", run, status=4).stderr


def test_a_later_attempt_goes_on_in_the_same_folder_and_replaces_the_earlier_outputs(lab):
    run = lab.submit("--ship", "--retries", "2", "--", "sh", "-c", "echo $ROTA_RESTARTS >> steps; grep -q 2 steps")
    assert lab.finish(run)["reason"] == "Exited with status 0."
    assert texts(lab.folder) == {"steps": "0\n1\n2\n"}


def test_a_cancelled_jobs_outputs_are_kept_and_told_of_when_its_folder_has_gone(lab, tmp_path):
    (folder := tmp_path / "brief").mkdir()
    run = lab.submit("--ship", "--", "sh", "-c", "echo 1 > made; echo ready; sleep 1000", cwd=folder)
    until(lambda: lab.logs(run))
    folder.rmdir()
    lab("cancel", run)
    assert f"No such file or directory. `rota fetch {run}` brings them." in lab.finish(run)["reason"]
    lab("fetch", run, "--to", folder)
    assert texts(folder) == {"made": "1\n"}


def test_outputs_that_cannot_be_packed_stay_where_the_reason_says(rootless):
    result = rootless("run", "--ship", "--", "sh", "-c", "echo 1 > made; chmod 0 made", status=1)
    run = rootless.show(1000)
    assert run["state"] == "failed"
    assert "Permission denied" in run["reason"]
    assert f"No outputs came back. Whatever it wrote is in {rootless.home}/shipped/1000/folder." in result.stderr
    rootless("server", "stop")
    rootless("server", "start")
    assert (rootless.home / "shipped/1000/folder/made").exists()


def test_a_root_server_brings_outputs_back_with_only_their_owners_powers(shared):
    bob, gate = shared.bob, shared.bob.gate()
    write(bob.folder, {"roots/file": "root's"})
    (bob.folder / "roots").chmod(0o755)
    run = bob.submit("--ship", *gate.command("id -un > who; echo job > roots/file"))
    until(lambda: gate.starts)
    shared.carol.execute("ls", shared.home / f"shipped/{run}/folder", status=2)
    gate.open()
    assert "'roots/file' could not be written: Permission denied" in bob.finish(run)["reason"]
    assert (bob.folder / "roots/file").read_text() == "root's"
    assert (bob.folder / "who").read_text().strip() == (bob.folder / "who").owner() == bob.name


def test_one_users_upload_is_no_use_to_another(shared):
    shared.bob.submit("--ship", "--hold", "--", "true")
    (stored,) = stored_uploads(shared)
    body = f'{{"command": ["true"], "shipment": {{"folder": "/x", "host": "x", "parcel": "{stored.name}"}}}}'
    for person, status in ((shared.carol, 409), (shared.bob, 201)):
        with connect(shared.url) as connection:
            headers = {"Authorization": f"Bearer {person.token()}", "Content-Type": "application/json"}
            connection.request("POST", "/v1/runs", body, headers)
            assert connection.getresponse().status == status


def test_an_old_upload_goes_unless_a_run_needs_it_and_a_requeue_is_then_refused(lab):
    ended = lab.finish(lab.submit("--ship", "--", "true"))["id"]
    write(lab.folder, {"more": "needed"})
    held = lab.submit("--ship", "--hold", "--", "cat", "more")
    lab("server", "stop")
    for stored in stored_uploads(lab):
        os.utime(stored, (time.time() - 15 * 86400,) * 2)
    lab("server", "start")
    until(lambda: len(stored_uploads(lab)) == 1)
    assert "kept for 14 days. Submit it anew." in lab("requeue", ended, status=3).stderr
    lab("release", held)
    lab("wait", held)
    assert lab.logs(held) == "needed"


def test_a_folder_past_the_limit_is_refused_unread_with_its_largest_files(lab, laptop):
    for name, size in (("weights.pt", 40 << 30), ("data.bin", 2 << 30)):
        with (lab.folder / name).open("wb") as file:
            file.truncate(size)
    refusal = laptop("submit", "--", "true", status=2).stderr
    assert "42G is more than the limit of 1G. Its largest files are 'weights.pt' (40G), 'data.bin' (2G)." in refusal
    laptop("submit", "--gpus", "9", "--", "true", status=3)  # which is found out before anything is packed
    assert not lab.json("ls", "--all")
    assert lab("run", "--", "ls").stdout == "data.bin\nweights.pt\n"


def test_a_home_folder_is_never_shipped_nor_any_with_no_ship(lab, laptop):
    home = lab("run", "--", "sh", "-c", "getent passwd $(id -u) | cut -d: -f6").stdout
    assert laptop("run", "--", "pwd", env={"HOME": lab.folder}).stdout == home
    assert laptop("run", "--no-ship", "--", "pwd").stdout == home
    assert laptop("shell", "--", "pwd").stdout == home
    assert laptop("srun", "--chdir=/usr", "pwd").stdout == "/usr\n"
    assert not stored_uploads(lab)


def test_a_terminal_is_shown_progress(laptop):
    write(laptop.folder, {"file": "12345"})
    ours, theirs = pty.openpty()
    laptop("submit", "--hold", "--", "true", stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
    assert b"\rPacking 5B of 5B" in shown
    assert b"\rSending " in shown


def test_an_upload_streams_to_disk_and_one_that_is_wrong_or_cut_short_leaves_nothing(lab, laptop):
    piece, pieces, server = bytes(1 << 20), 100, psutil.Process(lab.pid)

    def send(connection, digest, stated, sent):
        headers = {"Authorization": f"Bearer {laptop.env['ROTA_TOKEN']}", "Content-Length": str(stated << 20)}
        connection.request("PUT", f"/v1/parcels/{digest}", [piece] * sent, headers)

    def status_of(*upload):
        with connect(laptop.env["ROTA_URL"]) as connection:
            send(connection, *upload)
            return connection.getresponse().status

    digest = hashlib.sha256(piece * pieces).hexdigest()
    assert (status_of(digest, 1, 1), status_of(digest, 2048, 0), status_of("..", 0, 0)) == (400, 413, 400)
    with connect(laptop.env["ROTA_URL"]) as connection:
        send(connection, digest, 2, 1)
        until(lambda: stored_uploads(lab))
    until(lambda: not stored_uploads(lab))
    before = peak_memory(server)
    assert status_of(digest, pieces, pieces) == 204
    assert peak_memory(server) - before < 20 << 20
    assert [(each.name, each.stat().st_size) for each in stored_uploads(lab)] == [(digest, pieces << 20)]


def peak_memory(process):
    with open(f"/proc/{process.pid}/status") as file:
        return int(file.read().partition("VmHWM:")[2].split()[0]) << 10


def test_the_sdk_ships_only_those_of_a_batch_that_need_it(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    with Client(home=lab.home) as client:
        jobs = [{"command": ["sh", "-c", f"pwd > {name}"], "ship": name == "copy"} for name in ("here", "copy")]
        here, copy = map(client.wait, client.submit_many(jobs))
    assert (here.shipment, copy.shipment.folder) == (None, str(lab.folder))
    assert texts(lab.folder) == {"here": f"{lab.folder}\n", "copy": f"{lab.home}/shipped/{copy.id}/folder\n"}
