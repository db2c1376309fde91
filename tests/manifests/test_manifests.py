"""Manifests as people type them, read with no server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.model.errors import BadInput, TooLarge
from rota.model.pools import Effect, NodeChoice, Taint, Toleration
from rota.server.features.manifests.formats.documents import write_documents
from tests.manifests.formats import as_document, read_manifests

CLEAN = """name: etl
version: v1
type: compute
compute:
  purpose: runnable
  nodePool:
    nodeSelector:
      example.org/spot: no
    tolerations:
      - key: dedicated
        value: 10
        effect: NoSchedule
"""
SITE = """
{name: Vision_Lab, version: v1beta, type: team, tags: a, team: {weight: "2.5", members: "b, a", aliases: "*"}}
---
name: team-Vision_Lab
version: v1
type: limits
limits: {gpueq: 3/7, cpus: 500m, memory: 1.5G, max_runtime: 90m, runs: none, gpu_hold: 0,
  total: {monthly_credits: $9.50}}
---
name: uni
version: v1
type: pool
pool:
  engine: slurm
  host: "null"
  teams: [a, b]
  price: {gpu: 0.000001, gpu.A100: 0}
  setup: |
    module load cuda
    echo "a: b"
"""


def read(text, encoding="utf-8"):
    return read_manifests([("site.yaml", text.encode(encoding))])


def test_values_stay_as_they_were_typed():
    choice = NodeChoice((("example.org/spot", "no"),), (Toleration("dedicated", "10", Effect.NO_SCHEDULE),))
    assert read(CLEAN)[0].body.nodes == choice


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(encoding):
    for text in (
        CLEAN.replace("\n", " \r\n"),
        f"---\n# ours\n{CLEAN}---\n",
        CLEAN.replace("10", '"10"').replace("runnable", "\u201crunnable\u201d"),
        CLEAN.replace("  ", "\xa0 ").replace("  ", " \xa0"),
        CLEAN.replace("- key", "  key"),
        CLEAN.replace("type:", "description:\ntags: ~\ntype:"),
    ):
        assert read(text, encoding) == read(CLEAN)


def test_what_is_written_reads_back_the_same():
    manifests = read(f"{CLEAN}---{SITE}")
    assert read(write_documents(list(map(as_document, manifests)))) == manifests


@pytest.mark.parametrize(
    ("old", "new", "line", "hint"),
    [
        ("type: compute", "type: workflow", 3, "Write `type: compute`"),
        ("type: compute\n", "", 1, "Add `type: compute`"),
        ("compute:\n", "comptue:\n", 4, "Put the body under compute:"),
        ("version: v1\n", "", 1, "version is missing"),
        ("v1", "v2", 2, "'v2' should be 'v1'"),
        ("etl", "ETL", 1, "lower-case"),
        ("etl", "e" * 49, 1, "up to 48"),
        ("etl", "${{name}}", 1, "is a placeholder"),
        ("etl", "{{ name }}", 1, "fill it in"),
        ("purpose", "purpoze", 5, "Did you mean purpose?"),
        ("nodeSelector", "node_selector", 7, "Did you mean nodeSelector?"),
        ("effect", "efect", 12, "Did you mean effect?"),
        ("NoSchedule", "Never", 12, "'NoSchedule'"),
        ("value: 10", "value: 10\n        operator: Exists", 10, "can be no value"),
        ("spot: no", "spot: a b", 8, "not a label's value"),
        ("spot: no", "spot=no", 7, "must hold keys and values"),
        ("  purpose", "\tpurpose", 5, "Use spaces"),
        ("runnable", "'runnable", 5, "left open"),
        ("  nodePool", " nodePool", 6, "indentation"),
        ("version: v1", "version: v1\nname: two", 3, "given twice, first on line 1"),
        ("runnable", "\0", 5, "not text"),
        ("runnable", "[" * 100_000, 5, "nest"),
        (
            "name: etl",
            "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(f"k{n}: &a [{'*a,' * 9}]\n" for n in range(9)),
            5,
            "20,000",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_gets_its_file_line_and_hint(old, new, line, hint):
    with pytest.raises(BadInput) as error:
        read(CLEAN.replace(old, new, 1))
    assert str(error.value).startswith(f"site.yaml, line {line}: ")
    assert hint in str(error.value)


def test_one_apply_takes_a_limited_number_of_manifests():
    depot = "{{name: d{}-{}, version: v1, type: depot, depot: {{bucket: bb}}}}\n---\n"
    files = ((f"{at}.yaml", "".join(depot.format(at, each) for each in range(1000)).encode()) for at in range(200))
    with pytest.raises(TooLarge, match=r"2\.yaml, line 1: .* 2,000 manifests"):
        read_manifests(files)


@given(st.data())
def test_any_damage_is_read_or_refused_with_a_line(data):
    text = f"{CLEAN}---{SITE}"
    at = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.text(":-[]{}&*!|>'\"%@#,?\n\t a~", max_size=3))
    try:
        told = f"{read(text[:at] + damage + text[at + data.draw(st.integers(0, 12)) :])[0].place()}: read"
    except BadInput as error:
        told = str(error)
    assert told.startswith("site.yaml, line ")


@pytest.mark.parametrize(
    ("toleration", "tolerated"),
    [
        (Toleration("team", "vision", Effect.NO_EXECUTE), True),
        (Toleration("team", "vision"), True),
        (Toleration("team"), True),
        (Toleration(), True),
        (Toleration("team", ""), False),
        (Toleration("other"), False),
        (Toleration("team", None, Effect.NO_SCHEDULE), False),
    ],
)
def test_tolerations_mean_what_they_do_in_kubernetes(toleration, tolerated):
    taints = tuple(map(Taint.parse, ("team=vision:NoExecute", "slow:PreferNoSchedule")))
    assert (NodeChoice(tolerations=(toleration,)).objection((), taints) is None) == tolerated
