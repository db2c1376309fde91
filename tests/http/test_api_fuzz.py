"""Schemathesis, as an admin, against every route."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs

pytestmark = [needs.root, needs.program("unshare", "setpriv", "ip")]

EXAMPLES = os.environ.get("ROTA_TEST_EXAMPLES", "5")
# 503 is how the server says that something else is down or missing, such as a cluster that was made up.
SETTINGS = """
[checks]
enabled = false
not_a_server_error = { enabled = true, expected-statuses = ["2xx", "3xx", "4xx", "503"] }
"""
SCRIPT = """
ip link set lo up
owner() { setpriv --reuid "$OWNER" --regid "$GROUP" --clear-groups rota "$@"; }
url=$(owner server start --json | sed 's/.*"url": "\\([^"]*\\)".*/\\1/')
owner submit --name held --hold -- true
owner wait "$(owner submit -- echo hello)"
token=$(owner token create)
"$0" run "$url/openapi.json" --header "Authorization: Bearer $token" "$@"
ROTA_URL=$url ROTA_TOKEN=$token rota audit
"""


@pytest.mark.timeout(900)
def test_no_request_that_the_schema_suggests_makes_the_server_fail(rootless):
    """The server is an ordinary user's and has only loopback, since it is asked to run and call whatever is made up."""
    (rootless.folder / "schemathesis.toml").write_text(SETTINGS)
    options = ["--phases=examples,fuzzing", f"--max-examples={EXAMPLES}", "--generation-deterministic", "--no-shrink"]
    options += ["--exclude-path=/v1/server/stop", "--suppress-health-check=all", "--request-timeout=60"]
    command = ["unshare", "--net", "sh", "-ec", SCRIPT, Path(sys.executable).with_name("schemathesis"), *options]
    env = rootless.env | {"OWNER": str(rootless.user.pw_uid), "GROUP": str(rootless.user.pw_gid)}
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    done = subprocess.run(command, cwd=rootless.folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    assert "team add" in done.stdout  # it got past authentication, and changed things
