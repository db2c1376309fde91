"""The cards are the stub driver's. Podman, its reading of CDI files and the device files are real."""

import json
from pathlib import Path

import pytest

from rota.engines.local.containers import gpus
from rota.engines.local.containers.daemon import About
from rota.engines.local.gpus.slots import Gpu
from rota.engines.protocol import Rejected
from rota.model.gpus import Slot, SlotKind
from tests.support import machines
from tests.support.containers import PYTHON
from tests.support.driver import Driver, rtx4090s
from tests.support.lab import until


def describe(folder, minors, program):
    """As `nvidia-ctk cdi generate` does. `minors` has each card's device file, by its name."""

    def node(name, minor):
        return {"path": f"/dev/{name}", "type": "c", "major": 195, "minor": minor, "fileMode": 0o666}

    mount = {"hostPath": str(program), "containerPath": "/usr/bin/nvidia-smi", "options": ["ro", "bind"]}
    spec = {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [
            {"name": name, "containerEdits": {"deviceNodes": [node(f"nvidia{minor}", minor)]}}
            for name, minor in minors.items()
        ],
        "containerEdits": {"deviceNodes": [node("nvidiactl", 255)], "mounts": [mount]},
    }
    (folder / "nvidia.json").write_text(json.dumps(spec))


@machines.needed
@pytest.mark.parametrize("version", ["podman", "old_podman"])
def test_a_container_has_the_driver_and_only_its_own_cards(request, version):
    podman, lab = request.getfixturevalue(version), request.getfixturevalue("lab")
    Driver(lab, cards := rtx4090s(3))  # with the files 2, 3 and 1
    podman.serve(lab)("server", "stop")
    machines.start_server(lab, machines.own_dev(cards))
    job = ("--image", PYTHON, "--gpus", 1, "--")
    assert "nvidia-ctk cdi generate" in lab.finish(lab.submit(*job, "true"))["reason"]

    (program := podman.folder / "nvidia-smi").write_text("#!/bin/sh\necho from the machine\n")
    program.chmod(0o755)
    # The last is as it was before the cards were moved.
    describe(podman.cdi, {cards[0].uuid: 2, "1": 3, "2": 2}, program)
    try:
        first = lab.reach(lab.submit("--name", "first", "--gpus", 1, *lab.gate().command()), "running")
        script = 'nvidia-smi; echo "$CUDA_VISIBLE_DEVICES"; exec python3 -c "$@"'
        files = [f"/dev/nvidia{name}" for name in (1, 2, 3, "ctl")]
        seen = lab("run", *job, "sh", "-c", script, "sh", machines.TRY_DEVICES, *files).stdout.splitlines()
        assert seen == ["from the machine", "0", "hidden", "hidden", "allowed", "allowed"]
        none = lab("run", "--image", PYTHON, "--", "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES; ls /dev").stdout
        assert none.startswith("void\n")
        assert "nvidia" not in none

        kept = lab.reach(lab("deploy", "kept", *job[:-1]).stdout.strip(), "running")
        assert "given a GPU that is not its own" in lab.finish(lab.submit(*job, "true"))["reason"]
        sleeper = podman.api.get(f"/containers/{podman.containers(lab)[kept['id']]['Id']}/json").json()
        status = Path(f"/proc/{sleeper['State']['Pid']}/status").read_text()
        assert all(line in status for line in ("Uid:\t65534", "NoNewPrivs:\t1", f"CapBnd:\t{0:016}"))
        assert (sleeper["HostConfig"]["NetworkMode"], sleeper["HostConfig"]["PidsLimit"]) == ("none", 32)

        lab("exec", "kept", "--", "sh", "-c", "echo still here > /tmp/file")
        lab("container", "stop", "kept")
        lab("cancel", first["id"])
        lab.finish(first["id"])
        lab("container", "start", "kept")
        assert lab.show(kept["id"])["slots"] == first["slots"] != kept["slots"]
        moved = lab("exec", "kept", "--", "sh", "-c", "cat /tmp/file; echo /dev/nvidia?").stdout
        assert moved == "still here\n/dev/nvidia2\n"
        lab("container", "stop", "kept")
        # As a crash leaves it between the old container and the new.
        podman.api.delete(f"/containers/{podman.containers(lab)[kept['id']]['Id']}?force=1").raise_for_status()
        lab("container", "start", "kept")
        assert lab("exec", "kept", "--", "cat", "/tmp/file").stdout == "still here\n"
        lab("retire", "kept")
        until(lambda: not any("localhost/rota-" in tag and ":run-" in tag for tag in podman.images()))
    finally:
        (podman.cdi / "nvidia.json").unlink()


@machines.needed
def test_docker_without_cdi_gives_a_container_the_video_and_egl_libraries_too(docker, lab):
    Driver(lab, cards := rtx4090s(1))
    (docker.cdi / "minors").write_text(json.dumps({card.uuid: card.minor for card in cards}))
    docker.serve(lab)("server", "stop")
    machines.start_server(lab, machines.own_dev(cards), f"PATH={docker.folder}/bin:$PATH")
    seen = lab("run", "--image", PYTHON, "--gpus", 1, "--", "sh", "-c", "ls /driver; echo /dev/nvidia?").stdout
    libraries = ["libEGL_nvidia.so", "libcuda.so", "libnvidia-encode.so", "libnvidia-ml.so"]
    assert seen.split() == [*libraries, f"/dev/nvidia{cards[0].minor}"]


def test_docker_is_asked_through_cdi_where_it_reads_that_and_else_through_nvidias_runtime(tmp_path, monkeypatch):
    def ask(reads_cdi, *runtimes):
        daemon = About("Docker", "28", False, reads_cdi, frozenset(runtimes))
        return gpus.ask_for([Gpu(Slot("GPU-a", SlotKind("A100"), 1))], daemon, [tmp_path])["DeviceRequests"]

    monkeypatch.setenv("PATH", "")
    (tmp_path / "broken.yaml").write_text("kind: [")
    (tmp_path / "nvidia.yaml").write_text('kind: nvidia.com/gpu\ndevices:\n- name: "1"\n- name: GPU-a\n')
    assert ask(True, "nvidia") == [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=GPU-a"]}]
    assert ask(False, "nvidia") == [
        {"Driver": "nvidia", "DeviceIDs": ["GPU-a"], "Capabilities": [["compute", "utility", "video", "graphics"]]}
    ]
    with pytest.raises(Rejected, match="no way to give a container GPU 1"):
        ask(False, "runc")
