from tests.engines.kubernetes.pools import SMALL, add_pool
from tests.support.ssh_client import SshClient


def test_ssh_and_forwarding_reach_a_reservation_in_a_pod(kubernetes, lab):
    add_pool(lab, kubernetes)
    (empty := lab.folder / "empty").mkdir()
    lab.reach(int(lab("reserve", "--name", "desk", *SMALL, cwd=empty).stdout), "running")
    ssh = SshClient(lab)
    assert ssh("desk.rota", "echo $ROTA_SPOOL").stdout == "/rota/spool\n"
    ssh.check_all_ways_into("desk")
