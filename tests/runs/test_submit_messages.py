"""A submit names the cause when it is refused, and warns of anything that will have no effect."""

import pytest

from tests.support.lab import FOUR_GPUS


def test_bad_submits_are_refused_by_name_and_leave_nothing(lab):
    with (lab.folder / "huge.sh").open("w") as huge:
        huge.truncate(1 << 30)
    (lab.folder / "empty.sh").write_text(" \n")
    (lab.folder / "binary").write_bytes(b"\x7fELF\0")
    cases = {
        ("missing.sh",): "no script 'missing.sh'",
        ("huge.sh",): "limit of 4M",
        ("/dev/zero",): "limit of 4M",
        ("empty.sh",): "is empty",
        ("binary",): "not a script",
        (".",): "Is a directory",
        (): "nothing to run",
        ("--",): "nothing to run",
        ("--memory", "lots", "--", "true"): "--memory: 'lots' is not a size",
        ("--memory", "1k", "--", "true"): "less than the 8M",
        ("--time", "soon", "--", "true"): "--time: 'soon' is not a duration",
        ("--gpus", "-1", "--", "true"): "--gpus: '-1' is not a GPU request",
        ("--cpus", "0", "--", "true"): "--cpus: '0'",
        ("--array", "0-999999999", "--", "true"): "at most 100,000 tasks",
        ("--after", "", "--", "true"): "--after: '' is not a run id",
        ("--retries", "1e9", "--", "true"): "--retries",
        ("--name", "two\nlines", "--", "true"): "--name",
        ("--env", "=1", "--", "true"): "--env",
        ("--env", "NOT_SET_ANYWHERE", "--", "true"): "has no value",
        ("--gpu", "1", "--", "true"): "--gpu",
    }
    for arguments, cause in cases.items():
        result = lab("submit", *arguments, status=2)
        assert cause in result.stderr, arguments
        assert len(result.stderr.splitlines()) <= 2
        assert not result.stdout
    assert "The pools are: local" in lab("submit", "--pool", "mars", "--", "true", status=4).stderr
    assert lab.json("ls", "--all") == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--gpus 1 --gpus 2", "--gpus is given more than once"),
        ("--env A=1 --env A=2", "A is given more than once"),
        ("--env ROTA_RUN_ID=1", "--env ROTA_RUN_ID is ignored"),
    ],
)
def test_a_value_that_is_replaced_is_named(lab, options, words):
    assert words in lab("submit", "--hold", *options.split(), "--", "true").stderr


def test_a_key_that_finds_a_run_with_other_options_says_so(lab):
    def submit(gpus):
        return lab("submit", "--hold", "--key", "k", "--gpus", gpus, "--", "true").stderr

    assert ["Nothing new" in submit(gpus) for gpus in (1, 1, 2)] == [False, False, True]


def test_running_a_script_as_a_program_says_that_its_directives_are_not_read(lab):
    (script := lab.folder / "job.sh").write_text("#!/bin/sh\n#SBATCH --gres=gpu:1\ntrue\n")
    script.chmod(0o755)
    assert "#SBATCH lines of ./job.sh are ignored" in lab("run", "./job.sh").stderr


def test_run_takes_a_script_which_can_find_the_files_beside_it(lab):
    (lab.folder / "words").write_text("hello")
    (lab.folder / "job.sh").write_text('cat "$ROTA_SCRIPT_DIR/words"')
    done = lab("run", "job.sh", "--gpus", 1)
    assert done.stdout == "hello"
    assert "--gpus comes after job.sh" in done.stderr


def test_what_will_have_no_effect_is_pointed_out(lab):
    assert "is ignored" in lab("run", "--env", "CUDA_VISIBLE_DEVICES=2", "--", "true").stderr
    lab.submit("--key", "k", "--", "echo", "a")
    assert "Nothing new was submitted" in lab("submit", "--key", "k", "--", "echo", "b").stderr
    lab.configure(FOUR_GPUS.replace("count = 4", "count = 2"))
    assert "has changed" in lab("server", "start").stderr
    assert "has changed" in lab("doctor").stdout
