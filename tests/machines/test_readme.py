"""The README's path on a fresh Debian 13: a personal server with a job, then a shared one, then none."""

import pytest

from tests.support import guests

pytestmark = [*guests.needed, pytest.mark.slow, pytest.mark.timeout(3000)]

OWN = "/srv/venv/bin/rota"
NVIDIA_SMI = """#!/bin/sh
[ "$*" != "-pm 1" ] || sed -i '/^persistent/d; /^card/a persistent 1' /etc/nvml-stub
if grep -q '^persistent' /etc/nvml-stub; then echo Enabled; else echo Disabled; fi
"""
BUILD = """
mkdir -p /tmp/image/bin; cp /bin/busybox /tmp/image/bin/sh; tar -C /tmp/image -c . | podman import -q - localhost/base:1
rota image create mine --base localhost/base:1
"""


def test_an_install_takes_over_leaves_doctor_all_ok_and_is_removed_whole(guest):
    guest.add_gpus()
    guest.write("/usr/bin/nvidia-smi", NVIDIA_SMI, 0o755)
    guest("systemctl disable --now podman.socket")
    before = guest("find /etc /opt /usr/local /var/lib -name '*rota*' -o -name storage.conf | sort")
    wait = "sh -c 'until [ -e /tmp/go ]; do sleep 1; done; echo finished'"
    run = guest(f"{OWN} submit --gpus 1 --cpus 1 --memory 256M -- {wait}", "admin")

    said = guest.install_rota("--group lab --yes").stderr
    assert "admin's personal server keeps its runs" in said
    (held,) = guest.json(f"rota show {run} --json", "admin")["slots"]
    assert [slot["uuid"] for slot in guest.json("rota nodes --json")[0]["slots"] if slot["trouble"]][:1] == [held]
    guest("touch /tmp/go")
    assert guest(f"rota wait {run} >/dev/null; rota logs {run}", "admin") == "finished"

    # The stand-in driver has no container toolkit to go with it.
    doctor = guest.json("rota doctor --json")
    assert [each["detail"] for each in doctor if each["status"] != "ok"] == [
        each["detail"] for each in doctor if each["detail"].endswith("cannot give them GPUs.")
    ]
    assert "Builds" in [each["name"] for each in doctor]
    assert "nvidia-smi -pm 1" in guest("systemctl cat rota")

    report = guest.json("rota doctor --test --wait 300 --json", "alice", status=1)
    errors = {each["name"]: each["detail"] for each in report["checks"] if each["status"] == "error"}
    assert list(errors) == ["CUDA"], report
    assert "libcuda.so.1" in errors["CUDA"]

    guest(BUILD)
    assert "localhost/rota-" in guest("podman images")
    guest(f"{OWN} server uninstall")
    print(guest("ls -A /var/lib/rota"))
    assert "localhost/rota-" not in guest("podman images")
    assert guest("test -e /var/lib/rota/rota.db; systemctl is-enabled podman.socket", status=1) == "disabled"
    guest(f"{OWN} server uninstall --purge --yes")
    assert guest("find /etc /opt /usr/local /var/lib -name '*rota*' -o -name storage.conf | sort") == before
