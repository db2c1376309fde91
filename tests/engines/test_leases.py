"""Which cores and ports the local engine gives out."""

from rota.engines.local.cores import Cores
from rota.engines.local.leases import Leases
from rota.model.runs import AttemptId


def test_cores_are_shared_only_when_none_is_free_and_come_back_once(monkeypatch, tmp_path):
    monkeypatch.setattr("rota.engines.local.cores.SYS", tmp_path)
    cores = Cores([4, 5])
    leases, attempts = Leases(), [AttemptId(run, 1) for run in range(3)]
    held = []
    for attempt in attempts:
        leases.hold(attempt, lease := leases.choose(cores, 1, []))
        held.append(lease)
    assert [(each.cores, each.cpu_ids) for each in held] == [([4], [0]), ([5], [1]), ([4], [0])]
    assert len({each.port for each in held}) == 3

    for attempt in (attempts[1], attempts[1], attempts[0]):
        leases.release(attempt)
    assert leases.choose(cores, 1, []).cores == [5]
    leases.release(attempts[2])
    assert leases.choose(cores, 1, []).cores == [4]
