"""Public keys, as people paste them."""

import subprocess

import pytest

from rota.model.errors import BadInput
from rota.server.features.ssh_gateway.model import parse_keys
from tests.support import needs

pytestmark = needs.program("ssh-keygen")


def make_key(path, *options):
    """Its public line, and its fingerprint as OpenSSH gives it."""
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-C", "zoë at home", "-f", path, *options], check=True)
    listed = subprocess.run(["ssh-keygen", "-lf", path], check=True, capture_output=True, text=True)
    return path.with_suffix(".pub").read_text(), listed.stdout.split()[1]


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_a_key_reads_the_same_however_it_was_saved(tmp_path, kind):
    line, fingerprint = make_key(tmp_path / "key", "-t", kind, *(["-b2048"] if kind == "rsa" else []))
    for text in (
        line,
        f"\ufeff# mine\r\n\r\n  {line.strip()} \r\n",
        line.replace(" ", "\t"),
        line.replace(" ", "\xa0"),
    ):
        assert [(key.fingerprint, key.label) for key in parse_keys(text, 1, 0)] == [(fingerprint, "zoë at home")]


def test_what_is_not_a_good_key_is_refused_with_its_line_and_a_hint(tmp_path):
    line, _ = make_key(tmp_path / "key", "-t", "ed25519")
    for text, words in {
        "": "no key in it",
        f"{line}{line[:48]}": "Line 2: the key is cut short",
        line.replace("ssh-ed25519", "ssh-rsa"): "cut short or damaged",
        line.replace("ssh-ed25519", "ssh-dss"): "takes no ssh-dss keys",
        f'from="10.0.0.1" {line}': "heeds no options",
        "---- BEGIN SSH2 PUBLIC KEY ----": "ssh-keygen -i",
        make_key(tmp_path / "weak", "-t", "rsa", "-b", "1024")[0]: "needs 2048 bits",
    }.items():
        with pytest.raises(BadInput, match=words):
            parse_keys(text, 1, 0)
