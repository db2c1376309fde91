"""Tokens, and reaching a server from elsewhere with one."""

import hashlib
from datetime import datetime, timedelta

from tests.support import needs
from tests.support.http import status_of
from tests.support.lab import until
from tests.support.shared import SHARED

ELSEWHERE = {"ROTA_HOME": None}


def test_only_a_tokens_hash_is_kept(shared):
    token = shared.bob.token()
    kept = b"".join(path.read_bytes() for path in shared.home.rglob("*") if path.is_file())
    assert hashlib.sha256(token.encode()).hexdigest().encode() in kept
    assert token[-20:].encode() not in kept
    assert token[-20:] not in shared("token", "list", "--json").stdout + shared("audit").stdout


def test_tokens_expire_and_are_limited_in_life_and_number(shared):
    bob, url = shared.bob, shared.url
    usual, brief = bob.json("token", "create"), bob.token("--expires", "1s")
    created, expires = (datetime.fromisoformat(usual[field]) for field in ("created_at", "expires_at"))
    assert abs(expires - created - timedelta(days=90)) < timedelta(seconds=1)
    until(lambda: "has expired" in bob("ls", env={"ROTA_TOKEN": brief}, status=None).stderr)
    for life in ("367d", "0s", "never"):
        bob("token", "create", "--expires", life, status=2)
    statuses = [status_of(url, "POST /v1/tokens", usual["token"], {"expires": "366d"}) for _ in range(100)]
    assert statuses == [201] * 99 + [409]


def test_a_token_is_revoked_by_its_id_its_name_or_itself(shared):
    bob, carol = shared.bob, shared.carol
    by_id, by_name, whole, kept = (bob.json("token", "create", "--name", name) for name in ("a", "rota_ci", "c", "d"))
    assert carol.json("token", "list") == []
    carol("token", "revoke", kept["id"], status=5)
    carol("token", "revoke", "d", status=4)
    shared.alice("token", "revoke", by_id["id"])
    bob("token", "revoke", "rota_ci")
    bob("token", "revoke", whole["token"])
    shared.kill_server()
    url = shared.json("server", "start")["url"]
    statuses = [status_of(url, "GET /v1/runs", each["token"]) for each in (by_id, by_name, whole, kept)]
    assert statuses == [401, 401, 401, 200]


@needs.program("openssl")
def test_login_over_tls_trusts_only_a_known_certificate_and_lasts_until_logout(shared):
    bob, laptop, certificate = shared.bob, shared.carol, shared.home / "certificate.pem"
    subject = ["-subj", "/CN=rota", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", shared.home / "key.pem"]
    shared.execute("openssl", "req", "-x509", *subject, *key, "-out", certificate, umask=0o022)
    shared.restart(f'{SHARED}tls_certificate = "certificate.pem"\ntls_key = "key.pem"\n')
    url, token, saved = shared.url, bob.token(), laptop.folder / ".config" / "rota" / "login.json"
    trusting = ["--certificate", certificate]

    for arguments, typed, status, cause in [
        ([url], token, 1, "--certificate"),
        ([url.replace("127.0.0.1", "localhost"), *trusting], token, 1, "not valid for 'localhost'"),
        ([url.replace("https", "http")], token, 1, "https://"),
        ([url.removeprefix("https://")], token, 2, "not a server's address"),
        ([url, "--certificate", shared.home / "config.toml"], token, 2, "holds no certificate"),
        ([url, "--certificate", "missing.pem"], token, 2, "'missing.pem' cannot be read"),
        ([url, *trusting], token[:-4], 5, "not valid"),
        ([url, *trusting], "", 2, "No token"),
    ]:
        assert cause in laptop("login", *arguments, stdin=typed, env=ELSEWHERE, status=status).stderr
    assert not saved.exists()

    copied = laptop.folder / "copied.pem"  # by way of a Windows editor, as is the token
    copied.write_text(f"\ufeff{certificate.read_text()}", newline="\r\n")
    login = laptop("login", f"{url}/", "--certificate", copied, stdin=f"\ufeff{token} \r\n", env=ELSEWHERE)
    assert f"as {bob.name}" in login.stderr
    copied.unlink()
    assert saved.stat().st_mode & 0o777 == 0o600
    assert laptop("run", "--", "id", "-un", env=ELSEWHERE, cwd="/").stdout == f"{bob.name}\n"
    laptop("logout")
    assert not saved.exists()


@needs.program("unshare", "hostname")
def test_a_client_on_another_machine_sends_no_environment_even_through_a_tunnel(shared):
    bob = shared.bob
    remote = {"ROTA_URL": shared.url, "ROTA_TOKEN": bob.token(), "MINE": "inherited"}
    job = ["run", "--no-ship", "--env", "GIVEN=given", "--", "sh", "-c", "echo $PWD $MINE $GIVEN"]
    laptop = ["unshare", "--uts", "sh", "-c", 'hostname laptop && exec "$@"', "sh"]
    assert shared.execute(*laptop, shared.program, *job, env=remote).stdout == f"{bob.user.pw_dir} given\n"
    assert bob(*job, env=remote).stdout == f"{bob.folder} inherited given\n"
