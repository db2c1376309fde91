"""From a first login to a notebook, with a real Podman, OpenSSH and JupyterLab."""

import json
import os
from pathlib import Path

import httpx2
import pytest
from websockets.sync.client import connect

from tests.support.containers import BUSYBOX, PYTHON
from tests.support.ssh_client import SshClient, tunnel
from tests.support.terminal import Terminal


def jupyter(lab, path, body=None):
    url, headers = f"http://127.0.0.1:{lab['port']}{path}", {"Authorization": f"token {lab['token']}"}
    answer = httpx2.request(
        "GET" if body is None else "POST", url, json=body, headers=headers, trust_env=False, timeout=120
    )
    return answer.raise_for_status()


def run_cell(lab, kernel, code):
    """What it prints."""
    started = jupyter(lab, "/api/kernels", {"name": kernel}).json()
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "test", "username": "", "version": "5.3"}
    cell = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
    url = f"ws://127.0.0.1:{lab['port']}/api/kernels/{started['id']}/channels?token={lab['token']}"
    with connect(url, proxy=None, open_timeout=120) as channels:
        channels.send(json.dumps(cell | {"content": {"code": code, "silent": False}}))
        said = next(each for each in map(json.loads, channels) if each["msg_type"] in ("stream", "error"))
    return said["content"].get("text", said["content"])


@pytest.mark.timeout(600)
def test_a_newcomer_gets_a_notebook_on_a_gpu_and_finds_their_work_again(shared, podman):
    if not (wheels := os.environ.get("ROTA_TEST_JUPYTER")):
        pytest.skip("needs ROTA_TEST_JUPYTER, a folder with the wheels of JupyterLab")
    bob = podman.serve(shared).bob
    options = [
        "--gpus",
        1,
        "--mount",
        f"{wheels}:/wheels:ro",
        "--env",
        "PIP_NO_INDEX=1",
        "--env",
        "PIP_FIND_LINKS=/wheels",
    ]
    bob("setup", "--no-ssh-config", "--project", "first-day", "--base", PYTHON)
    with Path(bob.user.pw_dir, "dockerfiles/first-day.Dockerfile").open("a") as dockerfile:
        dockerfile.write("RUN echo built > /built\n")
    bob("project", "launch", "first-day", *options)

    ssh = SshClient(bob)
    ssh(
        "first-day.rota",
        "cat > /workspace/notes; touch /tmp/lost; python3 -m venv --without-pip /workspace/.venv",
        stdin="kept",
    )
    with tunnel(bob, "jupyter", "first-day") as lab:
        assert "JupyterLab" in jupyter(lab, "/lab").text
        assert httpx2.get(f"http://127.0.0.1:{lab['port']}/api/kernels", trust_env=False).status_code == 403
        kernels = jupyter(lab, "/api/kernelspecs").json()["kernelspecs"].items()
        names = {each["spec"]["display_name"]: name for name, each in kernels}
        assert set(names) == {"Python 3", "workspace/.venv"}
        cell = "import os, sys; print(sys.prefix, os.environ['CUDA_VISIBLE_DEVICES'], open('notes').read(), end='')"
        assert run_cell(lab, names["workspace/.venv"], cell) == "/workspace/.venv 0 kept"
        assert run_cell(lab, "python3", "print(get_ipython().kernel.parent.transport, end='')") == "ipc"
    ssh("first-day.rota", "python3 -m venv --without-pip /workspace/later")
    with tunnel(bob, "jupyter", "first-day") as again:
        kernels = jupyter(again, "/api/kernelspecs").json()["kernelspecs"].values()
        assert "later" in [each["spec"]["display_name"] for each in kernels]
        assert (again["token"], len(jupyter(again, "/api/kernels").json())) == (lab["token"], 2)

    with Path(bob.user.pw_dir, "dockerfiles/first-day.Dockerfile").open("a") as dockerfile:
        dockerfile.write("ENV EDITED=1\n")
    assert "earlier build" in bob("project", "launch", "First-Day").stderr
    bob("retire", "first-day")
    assert "has ended" in ssh("first-day.rota", status=255).stderr
    bob("deploy", "First-Day", "--gpus", 1)
    assert ssh("first-day.rota", "cat /built /workspace/notes; ! test -e /tmp/lost").stdout == "built\nkept"

    # An image with no Python still takes files, and says what a notebook lacks.
    bob("deploy", "bare", "--image", BUSYBOX)
    ssh(ssh.config, "bare.rota:/tmp/sent", program="scp")
    assert bob("exec", "bare", "cat", "/tmp/sent").stdout == ssh.config.read_text()
    assert "Jupyter needs python3" in bob("jupyter", "bare", status=3).stderr


def test_setup_asks_only_at_a_terminal_and_again_after_a_bad_key(lab):
    lab.env["HOME"] = str(lab.folder)
    assert "rota deploy NAME" in lab("setup").stderr
    key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43 + " laptop"
    terminal = Terminal(lab, "setup")
    for expected, answer in {
        "laptop": key[:50],
        "cut short": key,
        "ProxyCommand": "my thesis\nthesis\njax\n\n",
    }.items():
        terminal.expect(expected)
        terminal.type(f"{answer}\n")
    terminal.expect("is ready")
    assert terminal.process.wait() == 0
    assert [each["name"][:5] for each in lab.json("key", "list")] == ["rota@", "lapto"]
    assert "jax" in (lab.folder / "dockerfiles/thesis.Dockerfile").read_text()
