import pytest

from rota.model.errors import BadInput
from rota.model.requests import Health
from rota.server.features.manifests.formats.documents import write_documents
from rota.server.features.queries.model import Depot, QueryCluster
from rota.server.features.services.model import Ingress
from tests.manifests.formats import as_document, read_manifests

SITE = """\
name: chat
version: v1
type: service
service:
  replicas: 2
  servicePort: 8000
  ingress: {enabled: true, path: /models/chat, stripPath: true}
  health: {path: /health, period: 10s}
  drain: 1m
  envs: {MODE: fast}
  run: serve --port "$PORT"
---
name: results
version: v1
type: depot
depot:
  bucket: results
  path: exports
---
name: analytics
version: v1
type: cluster
cluster:
  minerva:
    replicas: 3
    resources:
      limits: {cpu: 2000m, memory: 2Gi}
    depots:
      - address: dataos://results
"""


def read(text):
    return read_manifests([("site.yaml", text.encode())])


def test_each_type_is_read_and_reads_the_same_once_written():
    service, depot, cluster = (each.body for each in read(SITE))
    assert (service.replicas, service.ingress, service.drain) == (2, Ingress("/models/chat", True, False), 60)
    assert (service.template.port, service.template.health) == (8000, Health("/health", period=10))
    assert depot == Depot("results", "results", "exports")
    assert cluster == QueryCluster("analytics", "query-default", 3, 2000, 2 << 30, ("results",))
    worker = "{name: w, version: v1, type: service, service: {run: x, replicas: 0, drain: 0, ingress: {enabled: no}}}"
    for manifests in map(read, (SITE, worker)):
        assert read(write_documents(list(map(as_document, manifests)))) == manifests


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("\n", "\r\n"),
        ("name: chat", "\ufeffname: chat"),
        ("replicas: 2", 'replicas: "2"'),
        ("8000", "'8000'"),
        ("stripPath: true", "stripPath: Yes"),
        ("/models/chat", "models/chat/"),
        ("path: /health", "path: health"),
        ("path: exports", "path: /exports/"),
        ("- address: dataos://results", "- results"),
        ("- address: dataos://results", "address: dataos://results:default"),
        ("2000m", "2"),
    ],
)
def test_a_file_as_people_type_it_reads_like_a_clean_one(clean, typed):
    assert read(SITE.replace(clean, typed)) == read(SITE)


@pytest.mark.parametrize(
    ("clean", "typed", "words"),
    [
        ("replicas: 2", "replica: 2", "line 5: .*Did you mean replicas"),
        ("replicas: 2", "replicas: 1000", "line 5: .*100"),
        ("/models/chat", "/", "line 7: .*Write it like /files"),
        ("/models/chat", "/a/../b", "line 7: .*Write it like /files"),
        ("/health", '"/a b"', "line 8: .*Write it like /health"),
        ("period: 10s", "period: 10", "line 8: .*needs a unit"),
        ("period: 10s", "perod: 10s", "line 8: .*Did you mean period"),
        ("drain: 1m", "volumes: cache:/cache", "line 5: .*one replica, or add :ro"),
        ("MODE: fast", "PORT: 80", "line 10: .*use servicePort"),
        ("  run: serve", "  # run: serve", "line 4: .*nothing to run"),
        ('run: serve --port "$PORT"', r'run: "serve\0"', "line 4: The command holds a NUL"),
        ("path: exports", "path: ../other", r"line 18: .*has \.\. in it"),
        ("cpu: 2000m", "gpu: 1", "line 26: .*Take out gpu"),
        ("dataos://results", "s3://results", "line 29: .*Write it like dataos://results"),
        (
            "type: depot\ndepot:\n  bucket: results\n  path: exports",
            "type: service\nservice: {run: x, ingress: {path: /models}}",
            "line 16: .*overlaps that of service chat",
        ),
    ],
)
def test_a_mistake_is_named_with_its_line_and_its_fix(clean, typed, words):
    with pytest.raises(BadInput, match=f"site.yaml, {words}"):
        read(SITE.replace(clean, typed))
