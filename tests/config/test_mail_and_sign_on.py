"""[notifications] and [sign_on], as admins write them."""

import pytest

from rota.model.errors import BadInput
from rota.server.config import read_config
from tests.support.lab import FOUR_GPUS

MAIL = '[notifications]\nsender = "rota@example.org"\n'
SIGN_ON = '[sign_on]\nclient_id = "rota"\nissuer = "http://127.0.0.1:1/lab/.well-known/openid-configuration"\n'


def settings(folder, text):
    (folder / "config.toml").write_text(text)
    return read_config(folder / "config.toml").settings(folder)


def test_what_is_copied_from_a_provider_is_understood(tmp_path):
    read = settings(tmp_path, f'{MAIL}smtp = "localhost:465"\ndomain = "@example.org"\n{SIGN_ON}label = ""')
    assert (read.channels.relay.security, read.channels.relay.domain) == ("tls", "example.org")
    assert (read.provider.issuer, read.provider.label) == ("http://127.0.0.1:1/lab", "single sign-on")
    assert settings(tmp_path, f'{MAIL}smtp = "localhost:587"').channels.relay.security == "starttls"


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (f'{MAIL}smtp = "localhost"', "with a port, like mail.example.org:587"),
        (f'{SIGN_ON}client_secret = "x"', "Did you mean secret_file"),
        ("[sso]", r"Did you mean \[sign_on\]"),
    ],
    ids=["port", "secret", "section"],
)
def test_a_mistake_gets_a_hint(tmp_path, text, hint):
    with pytest.raises(BadInput, match=hint):
        settings(tmp_path, text)


def test_the_doctor_finds_what_would_keep_people_from_signing_in(lab):
    def found():
        return [each["detail"] for each in lab.json("doctor", status=None) if each["name"] == "Sign-on"]

    lab.configure(FOUR_GPUS + SIGN_ON + 'secret_file = "secret"\nteams = { cv = "vision" }')
    assert found() == [f"{lab.home}/secret cannot be read.", "There is no team vision, so no group leads there."]
    (lab.home / "secret").write_text("x")
    lab("team", "add", "vision")
    assert found() == []
