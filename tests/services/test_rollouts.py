from hypothesis import given
from hypothesis import strategies as st

from rota.server.features.services.policy import ReplicaStatus, back_off, next_moves


def test_back_off_doubles_up_to_five_minutes():
    assert [back_off(failures) for failures in (1, 2, 3, 4, 11, 10**6)] == [0, 1, 2, 4, 300, 300]


def test_the_only_replica_never_makes_room_for_its_successor():
    assert next_moves(1, [ReplicaStatus(1, False, ready=True), ReplicaStatus(2, True, blocked=True)]) == (0, [])


def test_a_broken_revision_goes_before_the_good_one_that_it_was_to_replace():
    replicas = [ReplicaStatus(1, False, ready=True), ReplicaStatus(2, False, ready=True), ReplicaStatus(3, False)]
    assert next_moves(2, replicas) == (1, [3])


def test_a_replica_in_its_successors_way_goes_first_and_only_one_at_a_time():
    first, second = (ReplicaStatus(run, False, ready=True, conflicts=True) for run in (1, 2))
    assert next_moves(1, [first]) == (0, [1])
    assert next_moves(2, [first, second]) == (0, [2])
    assert next_moves(2, [first]) == (1, [])
    assert next_moves(2, [first, ReplicaStatus(3, True)]) == (0, [])
    assert next_moves(2, [first, ReplicaStatus(3, True, ready=True)]) == (0, [1])


@given(had=st.integers(0, 6), wanted=st.integers(0, 6), spare_room=st.booleans(), choices=st.randoms())
def test_an_update_ends_as_wanted_and_keeps_serving_on_the_way(had, wanted, spare_room, choices):
    room = max(had, wanted) + (spare_room or wanted == 1)
    replicas = {run: ReplicaStatus(run, current=False, ready=True) for run in range(had)}
    least = min(had, wanted) if spare_room else max(min(had, wanted) - 1, min(had, wanted, 1))
    for run in range(100, 200):
        moves = next_moves(wanted, list(replicas.values()))
        replicas = {key: each for key, each in replicas.items() if key not in moves.retire}
        if moves.start:
            replicas[run] = ReplicaStatus(run, current=True, blocked=len(replicas) >= room)
        for key, each in replicas.items():
            if each.blocked and sum(not other.blocked for other in replicas.values()) < room:
                replicas[key] = each._replace(blocked=False)
            elif not each.blocked and (run > 150 or choices.random() < 0.3):
                replicas[key] = each._replace(ready=True)
        assert sum(each.ready for each in replicas.values()) >= least
        assert len(replicas) <= wanted + 1
    assert [(each.current, each.ready) for each in replicas.values()] == [(True, True)] * wanted
