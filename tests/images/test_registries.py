"""Logins at a real registry, and the images that they open on the server's machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rota.model.errors import BadInput
from rota.model.storage.registries import registry_host, repository_of, site_address
from tests.support.console import ConsoleClient
from tests.support.containers import BUSYBOX
from tests.support.private_registry import PASSWORD

HELLO = ("--", "sh", "-c", "echo $IMAGE")


@pytest.fixture
def token_service():
    """The host of a stand-in for a registry that hands out tokens, as Docker Hub does. It takes ada's password."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            known = self.headers["Authorization"] == f"Basic {base64.b64encode(f'ada:{PASSWORD}'.encode()).decode()}"
            self.send_response(200 if known and self.path.startswith("/token?service=hub") else 401)
            self.send_header("WWW-Authenticate", f'Bearer realm="http://{host}/token",service="hub"')
            self.end_headers()
            self.wfile.write(json.dumps({"details": "incorrect username or password"}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield host
        server.shutdown()


def refusal(caller, image):
    ended = caller.finish(caller.submit("--image", image, *HELLO))
    assert ended["state"] == "failed", f"{image} was run"
    return ended["reason"]


def test_a_login_opens_an_image_to_its_owner_alone_and_only_until_the_logout(shared, daemon, registry):
    bob, carol, image = daemon.serve(shared).bob, shared.carol, registry.publish(daemon, "lab/secret")
    assert "cannot be pulled" in refusal(bob, image)
    registry.log_in(bob)
    assert bob("run", "--image", image, *HELLO).stdout == "private\n"

    held = daemon.api.get(f"/images/{image}/json").json()
    digest = held["RepoDigests"][0].partition("@")[2]
    shared("server", "stop")
    shared("server", "start")
    assert "rota registry login" in refusal(carol, image)
    assert "cannot be pulled" in refusal(carol, f"{registry.host}/lab/secret@{digest}")
    assert "cannot be pulled" in refusal(carol, f"{registry.host}/other@{digest}")
    assert "cannot be pulled" in registry.build(carol, "copy", f"FROM {image}\n", "failed")["reason"]

    assert bob("run", "--image", image, *HELLO).stdout == "private\n"
    bob("registry", "logout", registry.host)
    assert "cannot be pulled" in refusal(bob, image)


def test_a_short_name_does_not_find_podmans_copy_of_a_private_image(shared, podman, registry):
    bob, image = podman.serve(shared).bob, registry.publish(podman, "short")
    registry.log_in(bob)
    bob("run", "--image", image, "--", "true")
    assert podman.api.get("/images/short:latest/json").is_success
    assert "docker.io/library/short" in refusal(shared.carol, "short")  # its network has no route to there


def test_a_teams_login_serves_runs_and_builds_until_the_membership_ends(shared, podman, registry):
    bob, carol, image = podman.serve(shared).bob, shared.carol, registry.publish(podman, "lab/shared")
    shared("team", "add", "vision")
    assert "not in team vision" in registry.log_in(bob, "--team", "vision", status=5).stderr
    for member in (bob, carol):
        shared("user", "set", member.name, "--team", "vision")
    registry.log_in(bob, "--team", "vision")
    assert [(each["team"], each["username"]) for each in carol.json("registry", "list")] == [("vision", "ada")]
    registry.build(carol, "mine", f"FROM {image}\n")
    assert carol("run", "--image", image, *HELLO).stdout == "private\n"

    shared("user", "set", carol.name, "--team", "none")
    assert carol.json("registry", "list") == []
    assert "cannot be pulled" in refusal(carol, image)


def test_a_stopped_reservation_does_not_get_its_private_image_back_after_the_logout(lab, podman, registry):
    image = registry.publish(podman, "lab/kept")
    registry.log_in(podman.serve(lab))
    run = lab.json("deploy", "box", "--image", image)["id"]
    lab("container", "stop", "box")
    lab("registry", "logout", registry.host)
    lab("container", "start", "box", status=None)
    assert "cannot be pulled" in lab.finish(run)["reason"]


def test_an_image_that_no_login_has_pulled_needs_no_registry(lab, podman, registry):
    registry.log_in(podman.serve(lab))
    assert lab("run", "--image", BUSYBOX, *HELLO).stdout == "busybox\n"


def test_a_wrong_password_gives_the_registrys_words_and_leaves_the_last_login(lab, registry, token_service):
    registry.log_in(lab)
    before = lab.json("registry", "list")
    assert "authentication required" in registry.log_in(lab, password="wrong", status=3).stderr
    at_hub = ("registry", "login", token_service, "-u", "ada")
    assert "incorrect username or password" in lab(*at_hub, stdin="wrong", status=3).stderr
    assert lab.json("registry", "list") == before
    assert lab.json(*at_hub, stdin=f"{PASSWORD}\n")["warnings"] == []


def test_a_login_that_cannot_be_checked_is_kept_with_a_warning(lab, registry):
    registry.stop()
    assert "could not check the password" in registry.log_in(lab).stderr
    assert lab.json("registry", "logout", f"https://{registry.host}/v2/")["username"] == "ada"
    assert "no login at" in lab("registry", "logout", registry.host, status=4).stderr


def test_a_password_is_never_shown_or_stored_as_it_is(shared, registry):
    bob, console = shared.bob, ConsoleClient.of(shared.bob)
    mistaken = bob("registry", "login", registry.host, "--password", PASSWORD, status=2).stderr
    said = console.do("/registries", {"host": registry.host, "username": "ada", "password": PASSWORD})
    assert f"{registry.host} ada" in (page := console.read("/registries"))
    assert registry.host not in ConsoleClient.of(shared.carol).read("/registries")
    assert PASSWORD not in mistaken + said + page + str(shared.json("registry", "list")) + shared("audit").stdout
    stored = [path for path in shared.home.rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in path.read_bytes() for path in stored)

    bob("registry", "logout", registry.host, "--user", shared.carol.name, status=5)
    console.do(f"/registries/{registry.host}/logout", {"user": bob.name})
    assert shared.json("registry", "list") == []


def test_the_sdk_logs_in_and_out(lab, registry):
    program = f"""if True:
        import rota
        client = rota.Client()
        client.registry_login({registry.host!r}, "ada", {PASSWORD!r})
        print(*(each.username for each in client.registry_logins()))
        client.registry_logout({registry.host!r})
        print(client.registry_logins())
    """
    assert lab.execute("python", "-c", program).stdout == "ada\n[]\n"


@pytest.mark.parametrize(
    ("image", "repository"),
    [
        ("python:3.12", "docker.io/library/python"),
        ("docker://index.docker.io/python", "docker.io/library/python"),
        ("ada/net", "docker.io/ada/net"),
        (f"GHCR.io/ada/net@sha256:{'0' * 64}", "ghcr.io/ada/net"),
        ("localhost/net", "localhost/net"),
        ("/images/net.sif", None),
        (f"sha256:{'0' * 64}", None),
    ],
)
def test_each_way_to_write_a_repository_has_one_full_name(image, repository):
    assert repository_of(image) == repository


@pytest.mark.parametrize("text", ["", "ada", "ghcr.io/ada", "ghcr.io:99999", "ada:hunter2@ghcr.io", "a b.io"])
def test_what_is_not_a_host_is_refused(text):
    with pytest.raises(BadInput, match="not a registry's host") as refused:
        registry_host(text)
    assert "hunter2" not in str(refused.value)


def test_the_sites_address_is_a_host_and_a_path():
    assert site_address("https://Registry.example.org/rota/") == "registry.example.org/rota"
    with pytest.raises(BadInput, match="not a place in a registry"):
        site_address("registry.example.org/rota:latest")
