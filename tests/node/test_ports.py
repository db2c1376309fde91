"""Jobs on one machine share its network, so each is given a port to meet on."""

from tests.support.lab import until

LISTEN = """
import os, socket, time
listener = socket.create_server((os.environ["PET_MASTER_ADDR"], int(os.environ["PET_MASTER_PORT"])))
print(listener.getsockname()[1], os.environ["PET_MASTER_PORT"], os.environ["CUDA_VISIBLE_DEVICES"] or "none")
time.sleep(600)
"""


def test_a_job_submitted_from_a_job_has_its_own_port_and_none_of_its_gpus(lab):
    (lab.folder / "listen.py").write_text(LISTEN)
    script = "rota submit -- python listen.py > inner 2> /dev/null; python listen.py"
    outer = lab.submit("--gpus", 2, "--", "sh", "-c", script)
    first = until(lambda: lab.logs(outer).endswith("\n") and lab.logs(outer)).split()
    inner = int((lab.folder / "inner").read_text())
    second = until(lambda: lab.logs(inner).endswith("\n") and lab.logs(inner)).split()

    assert (first[2], second[2]) == ("0,1", "none")
    assert first[0] == first[1] != second[0] == second[1]
    assert all(20000 <= int(port) < 29500 for port in (first[0], second[0]))
