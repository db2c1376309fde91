import ssl
import subprocess
from http.client import HTTPSConnection
from urllib.parse import parse_qs, urlsplit

import pytest

from rota.server.features.services.addresses import Addresses
from rota.server.runs.service import Runs
from tests.services.served import apply
from tests.support import needs
from tests.support.in_process import serving
from tests.support.lab import FOUR_GPUS
from tests.support.slow_engine import Cluster, SlowEngine


@needs.program("openssl")
def test_the_proxy_leaves_loopback_only_with_tls_and_gives_out_the_url_that_is_set(lab):
    for setting, words in (('listen = "0.0.0.0:0"', "needs tls_certificate"), ('url = "http://10.0.0.1"', "host name")):
        assert words in lab.configure(f"{FOUR_GPUS}[services]\n{setting}\n")("server", "start", status=2).stderr

    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout key -out pem"
    subprocess.run(["openssl", *new.split()], cwd=lab.home, check=True, capture_output=True)
    lab.configure(f'{FOUR_GPUS}[services]\nurl = "https://Apps.example/"\ntls_certificate = "pem"\ntls_key = "key"\n')
    apply(lab, "service", "chat", {"run": "true", "replicas": 0})
    assert lab.json("service", "wait", "chat")["url"] == "https://apps.example/chat"
    link = urlsplit(lab.json("service", "token", "chat")["link"])

    trust = ssl.create_default_context(cafile=lab.home / "pem")
    connection = HTTPSConnection("localhost", int((lab.home / "proxy.port").read_text()), timeout=60, context=trust)
    connection.request("GET", f"/?{link.query}", headers={"Host": link.netloc, "Accept": "text/html"})
    with connection.getresponse() as response:
        assert response.headers["Location"] == "https://chat.apps.example/"
        assert response.headers["Set-Cookie"].startswith("__Host-")
        assert response.headers["Set-Cookie"].endswith("; Secure")


@pytest.mark.anyio
async def test_a_runs_port_has_a_host_and_a_token_of_its_own_until_the_run_ends(tmp_path):
    async with Cluster(tmp_path / "cluster") as cluster, serving(tmp_path, SlowEngine(cluster)) as server:
        routes, run = (
            server.core[Addresses],
            await server.reach(ref := await server.submit("exec sleep 1000"), "running"),
        )
        try:
            link = await routes.link_to_run(run, 8888, "jupyters", "/lab")
            assert link == await routes.link_to_run(run, 8888, "jupyters", "/lab")
            assert link != await routes.link_to_run(run, 6006, path="/lab")
            route = routes.named(routes.label_in(urlsplit(link).netloc))
            assert parse_qs(urlsplit(link).query) == {"rota_token": [route.token]}
            async with route.endpoints.one() as endpoint:
                assert (endpoint.run, endpoint.target, endpoint.token) == (run.id, 8888, "jupyters")
        finally:
            await server.core[Runs].cancel(server.me, ref)
            await server.reach(ref, "cancelled")
        assert routes.named(route.label) is None
