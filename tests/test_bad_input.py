"""Bad input gets the right exit status and a line or two that name the cause."""

import sys

import pytest

from rota.model.errors import BadInput
from rota.server.config import read_config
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


def test_bad_ids_and_commands_are_told_apart_from_unknown_ones(lab):
    for command in ("show", "why", "logs", "wait", "cancel", "hold", "release", "requeue"):
        assert "no run 77" in lab(command, 77, status=4).stderr
    for name in ("abc", "", "../server", "1 OR 1", "9" * 30, "1\r\nHost: x"):
        assert "is not" in lab("show", name, status=2).stderr
    assert "Did you mean `rota submit`?" in lab("sumbit", status=2).stderr
    assert "Did you mean `rota exec`?" in lab("container", "exec", "box", "ls", status=2).stderr
    run = lab.submit("--hold", "--", "true")
    lab("cancel", 77, run, status=4)
    assert lab.show(run)["state"] == "cancelled"


def test_names_and_arguments_stay_text(lab):
    name = "$(touch pwned); '--\" <b>é"
    run = lab.submit(
        "--name", name, "--", sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", b"\xff", "\x1b[2J"
    )
    assert lab.finish(run)["name"] == name
    assert lab.logs(run) == "['\\udcff', '\\x1b[2J']\n"
    assert "\x1b" not in lab("show", run).stdout
    assert not (lab.folder / "pwned").exists()


def test_a_broken_config_is_named_and_the_queue_is_there_once_it_is_mended(lab):
    run = lab.submit("--hold", "--", "true")
    lab("server", "stop")
    lab.configure("[local]\ncpus = 4\nmemory = 32G\n")
    assert "config.toml is not valid TOML" in lab("ls", status=2).stderr
    assert "line 3" in lab("doctor", status=1).stdout
    assert lab.configure(FOUR_GPUS).show(run)["held"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[local]\n\nmemory = "lots"', "line 3: local.memory: 'lots' is not a size"),
        ("[local]\ncpu = 4", "line 2: there is no setting 'local.cpu'. Did you mean cpus in [local]?"),
        ("cpus = 4", "Did you mean cpus in [local]?"),
        ("[local]\ncpus = 4\ncpus = 8", "That setting is there twice."),
        ("[lokal]", "Did you mean [local]?"),
        ("[local]\ncpus = 0", "'0' is not a number of CPUs"),
        ("[local]\ncpus = true", "'True' is not a number of CPUs"),
        ('[local]\nsimulated_gpus = [{model = "A100", mig = ["3g"]}]', "'3g' is not a MIG profile"),
        ('[local]\nsimulated_gpus = [{model = "A100", mig = ["7g.80gb", "1g.10gb"]}]', "do not fit on one A100"),
        ('[local]\nsimulated_gpus = [{model = "A100", count = 1000000000}]', "count"),
        ("[local]\nsimulated_gpus = 4", "should be a valid list"),
        ("[server]\ngrace = 30", "needs a unit"),
        ('[server]\nlisten = "8470"', "is not an address"),
        ("#" * 2_000_000, "limit of 1M"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_setting_is_named(tmp_path, text, cause):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(BadInput) as error:
        read_config(tmp_path / "config.toml")
    assert cause in str(error.value)


def test_a_config_as_people_save_it_reads_like_a_clean_one(tmp_path):
    def read(data):
        (tmp_path / "config.toml").write_bytes(data)
        return read_config(tmp_path / "config.toml")

    clean = read(FOUR_GPUS.encode())
    assert (clean.local.cpus, clean.local.memory, clean.server.grace) == (8000, 32 << 30, 1)
    for text in (FOUR_GPUS.replace("\n", "\r\n"), FOUR_GPUS.replace("= 8", '= "8"').replace("32G", "32 gb")):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            assert read(text.encode(encoding)) == clean
