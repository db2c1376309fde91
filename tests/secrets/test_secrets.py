import json

import psutil
import pytest

from rota.cli.commands.storage.secrets import read_private
from rota.model.errors import Refused
from rota.server.core.store.vault import KEY_FILE, Vault
from tests.support.lab import until

VALUE = "hf_4711 $(id) 'x' é"


def test_a_secret_reaches_its_run_and_nothing_else(lab):
    refusal = lab("submit", "--secret", "HF_TOKEN", "--", "true", status=3).stderr
    assert "no secret HF_TOKEN" in refusal
    assert "hf_4711" not in lab("secret", "set", f"HF_TOKEN={VALUE}", status=2).stderr
    lab("secret", "set", "HF_TOKEN", stdin=f"{VALUE}\r\n")

    inner = "rota submit -- sh -c 'echo ${HF_TOKEN-unset}' > inner"
    run = lab.submit(
        "--secret", "HF_TOKEN", "--", "sh", "-c", f'{inner}; printf %s "$HF_TOKEN" | tee seen >/dev/null; sleep 999'
    )
    until(lambda: (seen := lab.folder / "seen").exists() and seen.read_text() == VALUE)
    supervisor = psutil.Process(lab.supervisor(run))
    shown = [str(each.cmdline()) for each in (supervisor, *supervisor.children(recursive=True))]
    shown += [json.dumps(lab.json(*words)) for words in (["secret", "list"], ["audit"], ["show", run])]
    assert "HF_TOKEN" in shown[-2]
    assert not [text for text in shown if "hf_4711" in text]
    assert lab.logs(lab.finish((lab.folder / "inner").read_text().strip())["id"]) == "unset\n"

    waiting = lab.submit("--hold", "--secret", "HF_TOKEN", "--", "true")
    lab("secret", "remove", "HF_TOKEN")
    lab("release", waiting)
    assert "no secret HF_TOKEN" in lab.reach(waiting, "failed")["reason"]
    lab("cancel", run)
    until(lambda: not any((lab.home / "spool").iterdir()))
    assert not [path for path in lab.home.rglob("*") if path.is_file() and b"hf_4711" in path.read_bytes()]


def test_a_teams_secret_is_for_its_runs_and_goes_with_it(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    echo = "--secret", "KEY", "--", "printenv", "KEY"
    alice("team", "add", "vision")
    alice("user", "set", bob.name, "--team", "vision")
    carol("secret", "set", "KEY", "--team", "vision", stdin="theirs", status=5)
    alice("secret", "set", "KEY", "--team", "vision", stdin="shared")
    assert bob("run", *echo).stdout == "shared\n"
    assert "add --team vision" in bob("secret", "remove", "KEY", status=4).stderr
    assert carol.json("secret", "list") == []
    carol("run", *echo, status=3)
    bob("secret", "set", "KEY", "--from-env", env={"KEY": "own"})
    assert bob("run", *echo).stdout == "own\n"
    alice("team", "remove", "vision")
    assert [each["user"] for each in alice.json("secret", "list")] == [bob.name]


def test_a_sealed_value_opens_only_under_its_label_and_key(tmp_path):
    vault = Vault(tmp_path)
    sealed = vault.seal("secret A", b"value")
    assert vault.open("secret A", sealed) == b"value"
    assert (tmp_path / KEY_FILE).stat().st_mode & 0o777 == 0o600
    with pytest.raises(Refused, match="not the key"):
        vault.open("secret B", sealed)
    (tmp_path / KEY_FILE).unlink()
    with pytest.raises(Refused, match="is missing"):
        vault.open("secret A", sealed)


@pytest.mark.parametrize(
    ("saved", "value"),
    [
        (b"\xef\xbb\xbftoken \r\n\r\n", "token"),
        ("token\r\n".encode("utf-16"), "token"),
        (b"-----BEGIN\r\nkey\r\n", "-----BEGIN\nkey\n"),
    ],
)
def test_a_value_reads_the_same_however_its_file_was_saved(tmp_path, saved, value):
    (tmp_path / "value").write_bytes(saved)
    assert read_private(str(tmp_path / "value")) == value
