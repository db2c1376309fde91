"""A batch job's --output, --error and --input files."""

import os
import re
import socket
import struct
import threading

from rota.node.supervisor.log import MOST_COPIED, Mirror
from tests.support import batch
from tests.support.batch import await_files
from tests.support.lab import until


def test_output_goes_to_the_named_files_and_to_rota_logs(lab):
    (lab.folder / "input").write_text("read\n")
    (lab.folder / "errors").write_text("old\n")
    options = ("-J", "né e", "-o", "new/deep/%x-%6j.out", "-e", "errors", "-i", "input")
    run = batch.start(lab, "cat; echo wrong >&2; await go; echo last", *options)
    until(lambda: lab.logs(run).count("\n") == 2)
    (lab.folder / "go").touch()
    lab.finish(run)
    assert (lab.folder / "new/deep/né e-001000.out").read_text() == "read\nlast\n"
    assert (lab.folder / "errors").read_text() == "wrong\n"
    assert sorted(lab.logs(run).split()) == ["last", "read", "wrong"]


def test_rota_logs_has_all_of_a_long_file_and_nothing_that_was_there_before(lab):
    (lab.folder / "out").write_text("old\n")
    lab.finish(run := batch.start(lab, "seq 500000", "-o", "out", "-e", "./out", "--open-mode=append"))
    logs = lab.logs(run)
    assert (logs.count("\n"), (lab.folder / "out").read_text() == "old\n" + logs) == (500000, True)


def test_the_copy_of_a_huge_file_stops_and_names_it(lab):
    run = batch.start(lab, "echo first; truncate -s 300M out; await go", "-o", "out")
    ending = f"\nrota: This copy ends here. The whole log is in {lab.folder / 'out'}.\n"
    until(lambda: lab.logs(run).endswith(ending))
    lab("cancel", run)
    lab.finish(run)
    copy, _, after = lab.logs(run).partition(ending)
    assert (copy[:6], len(copy), after.count("CANCELLED AT")) == ("first\n", MOST_COPIED, 1)


def test_a_stalled_filesystem_is_not_waited_for(tmp_path, monkeypatch):
    mirror, recovered = Mirror(), threading.Event()
    monkeypatch.setattr(os, "pread", lambda *_: recovered.wait() and b"")
    (tmp_path / "out").write_text("unread")
    with (tmp_path / "out").open("a+") as file:
        socket.send_fds(mirror.theirs, [struct.pack("q?", 0, True)], [file.fileno()])
    assert (mirror.read_new(), mirror.add(b"cancelled")) == (b"", False)
    assert f"The whole log is in {tmp_path / 'out'}." in mirror.read_new(last=True).decode()
    recovered.set()


def test_tasks_and_the_script_share_one_file_in_order(lab):
    lab.finish(run := batch.start(lab, "echo one; srun -o %j_%t.log echo two; echo three", "-o", "%j_0.log"))
    assert (lab.folder / "1000_0.log").read_text() == lab.logs(run) == "one\ntwo\nthree\n"


def test_a_requeued_job_adds_to_its_files(lab):
    run = batch.start(
        lab, "echo try $ROTA_RESTARTS; srun -o step echo x; touch ran; [ $ROTA_RESTARTS = 1 ] || await go"
    )
    await_files(lab, "ran")
    lab("requeue", run)
    assert lab.finish(run)["state"] == "completed"
    assert re.fullmatch(r"try 0\n.*JOB 1000 ON \S+ CANCELLED AT.*\n(Terminated.*\n)?try 1\n", batch.log(lab, run))
    assert (lab.folder / "step").read_text() == "x\nx\n"


def test_a_file_that_cannot_be_opened_fails_the_launch_and_is_named(lab):
    (lab.folder / "file").touch()
    for option, path, cause in (("-o", "file/log", "Not a directory"), ("-i", "absent", "No such file or directory")):
        shown = lab.finish(batch.start(lab, "touch ran", option, path))
        assert (shown["state"], shown["attempts"][0]["cause"]) == ("failed", "launch_failed")
        assert f"{path!r}: {cause}." in shown["reason"]
    assert not (lab.folder / "ran").exists()


def test_files_are_opened_with_the_owners_rights_and_no_more(shared):
    bob, theirs = shared.bob, shared.carol.folder / "notes"
    theirs.write_text("carol's")
    for option in ("-o", "-e", "-i"):
        assert "Permission denied" in bob.finish(batch.start(bob, "cat", option, theirs))["reason"]
    assert "Permission denied" in batch.run(bob, f"srun -o {theirs} true; srun -i {theirs} cat; true")[0]
    assert theirs.read_text() == "carol's"

    bob.finish(batch.start(bob, "srun -o made/step true", "-o", "made/log"))
    assert {(bob.folder / name).stat().st_uid for name in ("made", "made/log", "made/step")} == {bob.user.pw_uid}


def test_the_file_says_when_the_job_was_stopped_at_its_time_limit(lab):
    (lab.folder / "job.sh").write_text("#SBATCH -o out\nexec sleep 600")
    assert lab.finish(run := lab.submit("--time", "1s", "job.sh"))["state"] == "timeout"
    line = r"slurmstepd: error: \*\*\* JOB 1000 ON \S+ CANCELLED AT \d{4}-\d\d-\d\dT[\d:]{8} DUE TO TIME LIMIT \*\*\*\n"
    assert re.fullmatch(line, (lab.folder / "out").read_text())
    assert re.fullmatch(line, lab.logs(run))


def test_srun_makes_no_folder_named_for_a_home_or_a_variable(lab):
    lines = batch.run(lab, "srun --output=~/out true; srun -e '$SCRATCH/err' true; srun -o 'a$b~' true; ls")
    assert ["are not expanded" in line for line in lines[:2]] == [True, True]
    assert lines[2:] == ["a$b~", "slurm-1000.out"]


def test_slurms_commands_tell_of_a_log_that_cannot_be_opened(lab):
    (lab.folder / "d").mkdir()
    assert "'d/': Is a directory" in lab("sbatch", "-W", "-o", "d/", "--wrap", "true", status=125).stderr
    assert lab("sbatch", "-W", "--wrap", "exit 125", status=125).stderr == ""
    assert lab("sacct", "-nPXo", "reason").stdout.split() == ["JobLaunchFailure", "NonZeroExitCode"]
    assert "Reason=JobLaunchFailure" in lab("scontrol", "show", "job", 1000).stdout
