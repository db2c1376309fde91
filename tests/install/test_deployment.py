"""The server as deploy/ runs it: with the manifest's settings, command, probe and capabilities, but in no container."""

import json
import re
from pathlib import Path

import yaml

from tests.support import needs
from tests.support.lab import Caller, until

pytestmark = needs.root

DEPLOY = Path(__file__).parents[2] / "deploy"


@needs.program("openssl", "setpriv")
def test_the_first_admin_gets_a_token_and_nothing_runs_beside_the_server(lab, tmp_path):
    objects = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    command = json.loads(re.search("^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])
    config = objects["ConfigMap"]["data"]["config.toml"]
    lab.configure(config.replace("/etc/rota/tls", str(lab.folder)).replace("0.0.0.0:8470", "127.0.0.1:0"))
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=rota -addext subjectAltName=IP:127.0.0.1"
    lab.execute("openssl", *request.split(), "-keyout", "tls.key", "-out", "tls.crt")
    kept = ",".join(["-all", *(f"+{each.lower()}" for each in container["securityContext"]["capabilities"]["add"])])

    with lab.popen("setpriv", "--no-new-privs", f"--bounding-set={kept}", *command) as server:
        try:
            probe = container["startupProbe"]["exec"]["command"]
            until(lambda: server.poll() is not None or lab.execute(*probe, status=None).returncode == 0)
            assert server.poll() is None, server.stderr.read()
            lab("user", "add", "ada", "--admin", "--uid", 61500)
            token = lab("token", "create", "--user", "ada").stdout.strip()

            ada = Caller(tmp_path / "laptop", tmp_path)
            del ada.env["ROTA_HOME"]
            url = lab.json("server", "status")["url"]
            ada("login", url, "--certificate", lab.folder / "tls.crt", stdin=token)
            assert [each["uid"] for each in ada.json("user", "list") if each["name"] == "ada"] == [61500]
            assert "no nodes" in ada("submit", "--", "true", status=3).stderr
            ada("doctor")
        finally:
            server.terminate()
    assert server.returncode == 0


def test_someone_with_no_account_runs_jobs_under_the_ids_that_they_were_given(shared):
    shared("user", "add", "ada", "--uid", 61500, "--gid", 61600)
    assert "already ada's" in shared("user", "add", "eve", "--uid", 61500, status=3).stderr
    shared("user", "add", "eve", "--uid", 0, status=2)
    token = shared("token", "create", "--user", "ada").stdout.strip()
    remote = {"ROTA_HOME": None, "ROTA_URL": shared.url, "ROTA_TOKEN": token}
    assert shared("run", "--", "sh", "-c", "id -u; id -G", env=remote, cwd="/").stdout.split() == ["61500", "61600"]
