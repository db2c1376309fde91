"""Reading config.toml, and the errors that name a bad line of it."""

import pytest

from rota.model.errors import BadInput
from rota.server.config import read_config
from tests.support.lab import FOUR_GPUS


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


def test_a_broken_config_is_named_and_the_queue_is_there_once_it_is_fixed(lab):
    run = lab.submit("--hold", "--", "true")
    lab("server", "stop")
    lab.configure("[local]\ncpus = 4\nmemory = 32G\n")
    assert "config.toml is not valid TOML" in lab("ls", status=2).stderr
    assert "line 3" in lab("doctor", status=1).stdout
    assert lab.configure(FOUR_GPUS).show(run)["held"]


def test_a_restart_reads_the_config_and_keeps_running_work(lab):
    gate = lab.gate()
    run = lab.submit(*gate.command())
    lab.reach(run, "running")
    pid = lab.pid
    assert "cpuz" in lab.configure("[local]\ncpuz = 2")("server", "restart", status=2).stderr
    assert lab.pid == pid
    lab.configure(FOUR_GPUS.replace("count = 4", "count = 2"))
    assert (
        "logged in to"
        in lab("server", "restart", env={"ROTA_URL": lab.json("server", "status")["url"]}, status=3).stderr
    )
    assert not lab.json("server", "restart")["config_changed"]
    assert len(lab.json("nodes")[0]["slots"]) == 2
    gate.open()
    assert (lab.finish(run)["state"], gate.starts) == ("completed", 1)
