"""Whatever steps are asked for, those that are placed get what they asked and take nothing that is owned."""

from hypothesis import given
from hypothesis import strategies as st

from rota.node.spool import Node
from rota.node.steps.table import Need, place

NODES = [Node("a", 2, [0, 1]), Node("b", 6, [0, 1, 2, 3]), Node("c", 4, [])]


@st.composite
def needs(draw):
    nodes = draw(st.lists(st.integers(0, 2), min_size=1, unique=True))
    count = draw(st.integers(1, len(nodes)))
    return Need(
        "step",
        tasks=draw(st.integers(count, 6)),
        nodes=nodes,
        node_count=count,
        required=draw(st.integers(0, count)),
        cpus_per_task=draw(st.integers(1, 2)),
        gpus_per_task=draw(st.sampled_from([None, 0, 1])),
        owns_cpus=draw(st.booleans()),
        owns_gpus=draw(st.booleans()),
    )


@given(st.lists(needs(), max_size=8))
def test_placed_steps_have_what_they_asked_for_and_owners_never_share(asked):
    running = []
    for need in asked:
        parts = place(need, NODES, running)
        if not (need.owns_cpus or need.owns_gpus):
            assert bool(parts) == bool(place(need, NODES, [])), "only an owner waits"
        if parts:
            running.append((need, parts))
            assert (sum(part.tasks for part in parts), len(parts)) == (need.tasks, need.node_count)
            assert set(need.nodes[: need.required]) <= {part.node for part in parts} <= set(need.nodes)
            for part in parts:
                assert len(part.cpus) == part.tasks * need.cpus_per_task * need.owns_cpus
                assert len(part.gpus or ()) == part.tasks * (need.gpus_per_task or 0)
    placed = [(need, part) for need, parts in running for part in parts]
    cpus = [(part.node, cpu) for _, part in placed for cpu in part.cpus]
    gpus = [(part.node, gpu) for need, part in placed if need.owns_gpus for gpu in part.gpus or ()]
    assert (len(cpus), len(gpus)) == (len(set(cpus)), len(set(gpus)))
