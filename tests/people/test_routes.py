"""Who may call each route. A route that is added to the app must be added here."""

from base64 import b64encode
from enum import IntEnum
from hashlib import sha256
from typing import NamedTuple

from fastapi.routing import iter_route_contexts

from rota.server.http.app import create_app
from tests.services.served import apply
from tests.support.assembled import assembled
from tests.support.http import status_of
from tests.support.laptops import laptop_of


class Needs(IntEnum):
    NOTHING = 0
    USER = 1
    OWNER = 2  # of the thing named, or else an admin
    ADMIN = 3


class Call(NamedTuple):
    """A request that works for whoever is allowed it. The test fills in the names in braces."""

    needs: Needs
    name: str = ""
    query: str = ""
    body: object = None
    refused: bool = False  # once its caller has been let in, since it would need a cluster
    missing: bool = False  # likewise
    private: bool = False  # not even for an admin


def manifests(*teams):
    texts = {name: f"{{name: {name}, version: v1, type: team, team: }}" for name in teams}
    return [{"name": name, "content": b64encode(text.encode()).decode()} for name, text in texts.items()]


KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43 + " laptop"
JOB = {"command": ["true"], "hold": True}
BUCKET = {"name": "data", "url": "s3://data", "endpoint": "http://127.0.0.1:1", "check": False}

# They are called in this order.
ROUTES = {
    "GET /openapi.json": Call(Needs.NOTHING),
    "GET /healthz": Call(Needs.NOTHING),
    "GET /metrics": Call(Needs.NOTHING),
    "GET /v1/notifications": Call(Needs.OWNER, query="user={bob}"),
    "PATCH /v1/notifications": Call(Needs.ADMIN, body={"user": "root", "events": "end"}),
    "POST /v1/notifications/test": Call(Needs.USER, refused=True),
    "GET /v1/server": Call(Needs.USER),
    "GET /v1/doctor": Call(Needs.USER),
    "POST /v1/server/enforce": Call(Needs.ADMIN, query="on=false"),
    "GET /v1/clusters": Call(Needs.ADMIN),
    "POST /v1/clusters": Call(Needs.ADMIN, body={"name": "local", "hosts": "127.0.0.1:1"}, refused=True),
    "POST /v1/clusters/{name}/nodes": Call(Needs.ADMIN, "lab", body={"hosts": "127.0.0.1:1"}, missing=True),
    "DELETE /v1/clusters/{name}/nodes": Call(Needs.ADMIN, "lab", "node=n1", missing=True),
    "POST /v1/clusters/{name}/restart": Call(Needs.ADMIN, "lab", missing=True),
    "DELETE /v1/clusters/{name}": Call(Needs.ADMIN, "lab", missing=True),
    "GET /v1/audit": Call(Needs.ADMIN),
    "POST /v1/runs": Call(Needs.USER, body=JOB),
    "POST /v1/runs/batch": Call(Needs.USER, body=[JOB]),
    "POST /v1/runs/rehearse": Call(Needs.USER, body=JOB),
    "POST /v1/runs/crowds": Call(Needs.USER, body={}),
    "POST /v1/runs/search": Call(Needs.USER, body={}),
    "POST /v1/runs/batch/cancel": Call(Needs.USER, body=["1"]),  # it answers for each run; see test_boundaries.py
    "PUT /v1/parcels/{name}": Call(Needs.USER, sha256(b"{}").hexdigest(), body={}),
    "GET /v1/runs": Call(Needs.USER),
    "GET /v1/history": Call(Needs.USER),
    "GET /v1/runs/{name}": Call(Needs.USER, "{running}"),
    "GET /v1/runs/{name}/logs": Call(Needs.OWNER, "{running}"),
    "GET /v1/runs/{name}/metrics": Call(Needs.OWNER, "{running}"),
    "GET /v1/runs/{name}/trials": Call(Needs.OWNER, "{sweep}"),
    "GET /v1/runs/{name}/outputs": Call(Needs.OWNER, "{shipped}"),
    "GET /v1/runs/{name}/attach": Call(Needs.OWNER, "{running}"),
    "GET /v1/runs/{name}/entrance": Call(Needs.OWNER, "{running}", private=True),
    "GET /v1/runs/{name}/exec": Call(Needs.OWNER, "{running}", refused=True, private=True),
    "GET /v1/runs/{name}/port": Call(Needs.OWNER, "{running}", "number=80", refused=True, private=True),
    "GET /v1/runs/{name}/ssh": Call(Needs.OWNER, "{running}", refused=True, private=True),
    "POST /v1/runs/{name}/notebook": Call(Needs.OWNER, "{waiting}", refused=True, private=True),
    "GET /v1/gateway": Call(Needs.USER),
    "GET /v1/keys": Call(Needs.OWNER, query="user={bob}"),
    "POST /v1/runs/{name}/input": Call(Needs.OWNER, "{running}", "offset=0"),
    "POST /v1/runs/{name}/resize": Call(Needs.OWNER, "{running}", "rows=24&columns=80"),
    "POST /v1/runs/{name}/signal": Call(Needs.OWNER, "{running}", "number=18"),
    "PATCH /v1/runs/{name}": Call(Needs.OWNER, "{waiting}", body={"comment": "new"}),
    "POST /v1/runs/{name}/hold": Call(Needs.OWNER, "{waiting}"),
    "POST /v1/runs/{name}/requeue": Call(Needs.OWNER, "{waiting}"),
    "POST /v1/runs/{name}/release": Call(Needs.OWNER, "{running}"),
    "POST /v1/runs/{name}/cancel": Call(Needs.OWNER, "{waiting}"),
    "GET /v1/runs/{name}/artifacts": Call(Needs.OWNER, "{shipped}"),
    "GET /v1/runs/{name}/artifact": Call(Needs.OWNER, "{shipped}", "path=made"),
    "PUT /v1/artifacts/{name}": Call(Needs.OWNER, "{shipped}", "path=added&replace=true", body={}),
    "DELETE /v1/runs/{name}/artifacts": Call(Needs.OWNER, "{shipped}"),
    "GET /v1/storage": Call(Needs.OWNER, query="user={bob}"),
    "DELETE /v1/runs/{name}/logs": Call(Needs.OWNER, "{shipped}"),
    "DELETE /v1/logs": Call(Needs.OWNER, query="user={bob}"),
    "GET /v1/workspaces": Call(Needs.USER),
    "PATCH /v1/workspaces": Call(Needs.ADMIN, body={"user": "root", "source": "none"}),
    "GET /v1/volumes": Call(Needs.USER),
    "POST /v1/volumes": Call(Needs.USER, body={"name": "disk", "size": "16M"}, refused=True),  # the name is taken
    "PATCH /v1/volumes/{name}": Call(Needs.OWNER, "disk", body={"size": "16M"}),
    "DELETE /v1/volumes/{name}": Call(Needs.OWNER, "disk", refused=True),  # a run waits for it
    "GET /v1/samples": Call(Needs.USER),
    "GET /v1/runs/{name}/samples": Call(Needs.USER, "{running}"),
    "GET /v1/reservations": Call(Needs.USER),
    "GET /v1/reservations/{name}": Call(Needs.USER, "{reserved}"),
    "POST /v1/reservations/{name}/extend": Call(Needs.OWNER, "{reserved}", "duration=1m"),
    "POST /v1/reservations/{name}/keep-alive": Call(Needs.OWNER, "{reserved}", "duration=1m"),
    "POST /v1/reservations/{name}/pause": Call(Needs.OWNER, "{reserved}"),
    "POST /v1/reservations/{name}/unpause": Call(Needs.OWNER, "{reserved}"),
    "POST /v1/reservations/{name}/start": Call(Needs.OWNER, "{reserved}"),
    "POST /v1/reservations/{name}/stop": Call(Needs.OWNER, "{reserved}"),
    "DELETE /v1/reservations/{name}": Call(Needs.OWNER, "{reserved}"),
    "GET /v1/pools": Call(Needs.USER),
    "PATCH /v1/pools/{name}": Call(Needs.ADMIN, "local", body={"order": "fairshare"}),
    "POST /v1/pools": Call(Needs.ADMIN, body={"name": "local", "engine": "slurm"}, refused=True),
    "DELETE /v1/pools/{name}": Call(Needs.ADMIN, "local", refused=True),
    "GET /v1/resources": Call(Needs.ADMIN, query="type=pool"),
    "GET /v1/resources/schema": Call(Needs.USER),
    "POST /v1/resources/apply": Call(Needs.ADMIN, body=manifests("a", "b")),
    "POST /v1/resources/delete": Call(Needs.ADMIN, body=manifests("a")),
    "DELETE /v1/resources/{name}": Call(Needs.ADMIN, "b", "type=team"),
    "POST /v1/workflows/{name}/start": Call(Needs.OWNER, "features"),
    "GET /v1/workflows/{name}/executions": Call(Needs.OWNER, "features"),
    "GET /v1/workflows/{name}/execution": Call(Needs.OWNER, "features"),
    "POST /v1/workflows/{name}/stop": Call(Needs.OWNER, "features"),
    "POST /v1/pools/{name}/login": Call(Needs.USER, "local"),
    "GET /v1/services": Call(Needs.USER),
    "GET /v1/services/{name}": Call(Needs.OWNER, "chat"),
    "PATCH /v1/services/{name}": Call(Needs.OWNER, "chat", body={"replicas": 0}),
    "POST /v1/services/{name}/restart": Call(Needs.OWNER, "chat"),
    "POST /v1/services/{name}/token": Call(Needs.OWNER, "chat"),
    "POST /v1/query": Call(Needs.USER, body={"sql": "SELECT 1", "cluster": "huge"}, refused=True),
    "GET /v1/offers": Call(Needs.USER),
    "GET /v1/nodes": Call(Needs.USER),
    "POST /v1/nodes/{name}/drain": Call(Needs.ADMIN, "{node}"),
    "POST /v1/nodes/{name}/resume": Call(Needs.ADMIN, "{node}"),
    "GET /v1/users": Call(Needs.USER),
    "POST /v1/users": Call(Needs.ADMIN, body={"name": "guest"}),
    "PATCH /v1/users/{name}": Call(Needs.ADMIN, "{bob}", body={"weight": 2}),
    "GET /v1/teams": Call(Needs.USER),
    "POST /v1/teams": Call(Needs.ADMIN, body={"name": "vision"}),
    "PATCH /v1/teams/{name}": Call(Needs.ADMIN, "vision", body={"weight": 2}),
    "GET /v1/projects": Call(Needs.USER),
    "POST /v1/projects": Call(Needs.ADMIN, body={"name": "atlas"}),
    "PUT /v1/registries/{name}": Call(Needs.USER, "127.0.0.1:1", body={"username": "bob", "password": "x"}),
    "GET /v1/registries": Call(Needs.USER),
    "DELETE /v1/registries/{name}": Call(Needs.OWNER, "127.0.0.1:1", "user={bob}"),
    "PUT /v1/secrets/{name}": Call(Needs.USER, "KEY", body={"value": "x"}),
    "GET /v1/secrets": Call(Needs.USER),
    "DELETE /v1/secrets/{name}": Call(Needs.OWNER, "KEY", "user={bob}"),
    "POST /v1/buckets": Call(Needs.ADMIN, body=BUCKET),
    "PUT /v1/files/{name}/content": Call(Needs.USER, "workspace", "path=file", body={}),
    "GET /v1/files/{name}/content": Call(Needs.USER, "workspace", "path=file"),
    "GET /v1/files/{name}/entries": Call(Needs.USER, "workspace"),
    "GET /v1/files/{name}": Call(Needs.USER, "workspace"),
    "DELETE /v1/files/{name}": Call(Needs.USER, "workspace", "path=file"),
    "GET /v1/buckets": Call(Needs.USER),
    "DELETE /v1/buckets/{name}": Call(Needs.ADMIN, "data"),
    "GET /v1/images": Call(Needs.USER),
    "POST /v1/images/{name}/builds": Call(Needs.USER, "thesis", body={"dockerfile": "FROM scratch"}, refused=True),
    "DELETE /v1/build-cache": Call(Needs.OWNER, query="user={bob}", refused=True),
    "DELETE /v1/images/{name}": Call(Needs.OWNER, "thesis", "user={bob}", refused=True),
    "GET /v1/tokens": Call(Needs.USER),
    "GET /v1/limits": Call(Needs.OWNER, query="user={bob}"),
    "GET /v1/limits/all": Call(Needs.ADMIN),
    "PATCH /v1/limits": Call(Needs.ADMIN, body={"settings": {"gpueq": "2"}}),
    "GET /v1/credits": Call(Needs.OWNER, query="user={bob}"),
    "POST /v1/credits/grants": Call(Needs.ADMIN, body={"user": "guest", "amount": "5"}),
    "GET /v1/usage": Call(Needs.OWNER, query="user={bob}"),
    "DELETE /v1/tokens/{name}": Call(Needs.OWNER, "{token}"),
    "DELETE /v1/projects/{name}": Call(Needs.ADMIN, "atlas"),
    "DELETE /v1/teams/{name}": Call(Needs.ADMIN, "vision"),
    "DELETE /v1/users/{name}": Call(Needs.ADMIN, "guest"),
    "POST /v1/runs/cancel": Call(Needs.USER),
    "POST /v1/console/links": Call(Needs.USER),
    "POST /v1/keys": Call(Needs.USER, body={"keys": KEY}),
    "DELETE /v1/keys": Call(Needs.USER, query="key=laptop"),
    "POST /v1/tokens": Call(Needs.USER, body={}),
    "POST /v1/server/stop": Call(Needs.ADMIN),
}


def test_every_route_is_listed_here():
    routes = iter_route_contexts(create_app(assembled().routers).routes)
    assert {f"{method} {route.path}" for route in routes for method in route.methods - {"HEAD"}} == set(ROUTES)


def test_every_route_serves_those_whom_it_should_and_nobody_else(shared):
    alice, bob, url = shared.alice, shared.bob, shared.url
    names = {"bob": bob.name, "node": bob.json("nodes")[0]["name"], "running": bob.job_token()[0]}
    names["reserved"] = bob.json("deploy", "box", "--time", "1h")["id"]
    names["waiting"] = bob.submit("--hold", "--", "true")
    names["shipped"] = bob.finish(laptop_of(bob).submit("--", "sh", "-c", "touch $ROTA_OUTPUTS/made"))["id"]
    bob("volume", "create", "disk", "--size=16M")
    bob.submit("--hold", "--volume=disk:/data", "--", "true")
    (bob.folder / "task.yaml").write_text(bob("template", "task").stdout)
    names["sweep"] = bob.submit("--hold", "task.yaml")
    bob("apply", "-f", "-", stdin=bob("template", "workflow").stdout.replace("Forbid", "Allow"))
    apply(bob, "service", "chat", {"run": "true", "replicas": 0})
    apply(bob, "cluster", "huge", {"minerva": {"resources": {"limits": {"cpu": 999}}}})
    # Each with the most that it may do, and the status that it gets for asking more.
    callers = {
        "no token": (None, Needs.NOTHING, 401),
        "a wrong token": (alice.token()[:-4], Needs.NOTHING, 401),
        "an admin's job": (alice.job_token()[1], Needs.USER, 403),
        "another user": (shared.carol.token(), Needs.USER, 403),
        "the owner": (bob.token(), Needs.OWNER, 403),
        "an admin": (alice.token(), Needs.ADMIN, 403),
    }
    wrong = []
    for route, call in ROUTES.items():
        for who, (token, may, refusal) in callers.items():
            if "{token}" in call.name:
                names["token"] = bob.json("token", "create")["id"]
            if route == "DELETE /v1/files/{name}":
                status_of(url, "PUT /v1/files/workspace/content?path=file", token, {})
            if route == "DELETE /v1/registries/{name}":
                bob("registry", "login", call.name, "--username=bob", stdin="x")
            if route == "DELETE /v1/secrets/{name}":
                bob("secret", "set", "KEY", stdin="x")
            status = status_of(url, f"{route.format(name=call.name)}?{call.query}".format(**names), token, call.body)
            served = status == 409 if call.refused else status == 404 if call.missing else status < 300
            allowed = may == call.needs if call.private else may >= call.needs
            if (route, who) == ("GET /metrics", "a wrong token"):
                served = status == 401  # a scraper must not lose half its series unawares
            if not (served if allowed else status == refusal):
                wrong.append(f"{route} gave {who} {status}")
        if route == "POST /v1/runs/cancel":
            del callers["an admin's job"]  # it has just cancelled itself
    assert not wrong
