"""Jobs on a real cluster, under the role that Rota prints."""

import os

from tests.engines.kubernetes.pools import SMALL, add_pool, await_reason, changed_node, make_claim, staying_pods
from tests.engines.slurm.test_jobs import EXCHANGE, PEERS
from tests.support.kubernetes_cluster import BUSYBOX, PYTHON
from tests.support.lab import until
from tests.support.terminal import Terminal


def test_the_two_node_script_that_runs_on_slurm_runs_unchanged(kubernetes, lab):
    model = {"nvidia.com/gpu.product": "fake"}
    with changed_node(kubernetes, "n1", model), changed_node(kubernetes, "n2", model):
        add_pool(lab, kubernetes, "aliases=main")
        (lab.folder / "job.sh").write_text(EXCHANGE)
        (lab.folder / "exchange.py").write_text(PEERS)
        shown = lab.finish(run := int(lab("sbatch", "--parsable", "job.sh").stdout))
    assert (shown["state"], shown["pool"], shown["gpueq"]) == ("completed", "k8s", 6), shown["reason"]
    first, second = shown["nodes"]
    lines = [f"0 {first} heard {second} 0,1,2", f"1 {second} heard {first} 0,1,2"]
    assert sorted((lab.folder / f"logs/exchange-{run}.out").read_text().splitlines()) == lines
    assert sorted(lab.logs(run).splitlines()) == lines


def test_two_gangs_that_each_need_both_nodes_take_turns_and_waiting_costs_no_call(kubernetes, lab):
    add_pool(lab, kubernetes, f"shared={lab.folder}")
    gate, whole = lab.gate(), (*SMALL, "--nodes", 2, "--gpus", 4)
    first = lab.submit(*whole, *gate.command("echo $PET_NODE_RANK of $PET_NNODES"))
    second = lab.submit(*whole, "--", "sh", "-c", "echo $MASTER_ADDR$(env | grep ^SLURM); hostname -i")
    until(lambda: gate.starts == 2)

    before = len(kubernetes.calls())
    lab("cancel", waiting := lab.submit(*whole, "--", "true"))
    assert (lab.show(second)["state"], lab.finish(waiting)["state"]) == ("pending", "cancelled")
    assert [call["requestURI"] for call in kubernetes.calls()[before:] if call["verb"] != "watch"] == []

    gate.open()
    assert [lab.finish(run)["state"] for run in (first, second)] == ["completed"] * 2
    assert sorted(lab.logs(first).splitlines()) == ["0 of 2", "1 of 2"]
    assert sorted(map(lab.logs(second).count, set(lab.logs(second).split()))) == [1, 3]
    until(lambda: not staying_pods(kubernetes))


def test_a_pod_is_its_owners_and_a_shipped_folder_comes_back(kubernetes, shared, public_path):
    bob = shared.bob
    add_pool(shared, kubernetes, f"scratch={make_claim(kubernetes, public_path / 'claim')}", "setup=export SET=up")
    (bob.folder / "input").write_bytes(data := os.urandom(1_500_000))
    script = """
        cat input input > output; echo kept > $ROTA_WORKSPACE/kept; cat $ROTA_TOKEN_FILE > /dev/shm/token
        echo $(id -u) $USER $IMAGE $SET $GIVEN ${INHERITED:-none} $NVIDIA_VISIBLE_DEVICES ${PATH#*:}
        df -m /dev/shm | awk 'END { print $2 }'; grep CapEff /proc/self/status
        until [ -e $ROTA_WORKSPACE/go ]; do sleep 0.05; done
    """
    run = bob.submit(*SMALL, "--env", "GIVEN=secret-word", "--", "sh", "-c", script, env={"INHERITED": "yes"})
    until(lambda: "CapEff" in bob.logs(run))
    (pod,) = staying_pods(kubernetes)
    assert pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert "secret-word" not in str(pod)
    workspace = public_path / f"claim/workspaces/{bob.user.pw_uid}"
    (workspace / "go").touch()

    assert bob.finish(run)["state"] == "completed"
    who = f"{bob.user.pw_uid} {bob.name} python up secret-word none void /opt/image/bin:/usr/bin:/bin"
    assert bob.logs(run).splitlines() == [who, "256", f"CapEff:\t{0:016}"]
    assert (bob.folder / "output").read_bytes() == data * 2
    assert {path.stat().st_uid for path in (bob.folder / "output", workspace / "kept")} == {bob.user.pw_uid}
    assert not list(public_path.glob("claim/*/runs/*/*"))


def test_a_run_in_the_foreground_has_its_pipes_its_status_and_a_terminal(kubernetes, lab):
    add_pool(lab, kubernetes)
    ran = lab("run", *SMALL, "--", "sh", "-c", "wc -c; echo oops >&2; exit 7", stdin="x" * 600_000, status=7)
    assert (ran.stdout, ran.stderr.endswith("oops\n")) == ("600000\n", True)
    terminal = Terminal(lab, "shell", *SMALL)
    terminal.type("stty size; exit 3\n")
    terminal.expect("30 100")
    with terminal.process:
        assert terminal.process.wait() == 3


def test_an_image_without_python_is_lent_one_or_told_so(kubernetes, lab):
    add_pool(lab, kubernetes)
    job = (*SMALL, "--image", BUSYBOX, "--", "sh", "-c", "command -v python3; srun sh -c 'echo $IMAGE'")
    shown = lab.finish(lab.submit(*job))
    assert shown["state"] == "failed"
    assert "Its image has no Python 3.8" in shown["reason"]
    assert "`rota pool set k8s python-image=IMAGE`" in shown["reason"]
    lab("pool", "set", "k8s", f"python-image={PYTHON}")
    shown = lab.finish(lab.submit(*job))
    assert (shown["state"], shown["restarts"], lab.logs(shown["id"])) == ("completed", 0, "busybox\n"), shown["reason"]


def test_what_cannot_start_ends_with_its_cause_and_leaves_no_pod(kubernetes, lab):
    add_pool(lab, kubernetes, "start-within=8s", "shape.big=max=1,cpus=8,memory=8G,label=pool=big")
    small = (*SMALL, "--", "true")
    causes = {
        "Its image cannot be used": lab.submit("--image", "localhost/UPPER", *small),
        "Its image cannot be pulled": lab.submit("--image", "localhost:1/absent:test", *small),
        "cannot schedule its pod: 0/2 nodes are available": lab.submit("--pool", "k8s", "--cpus", 8, "--", "true"),
    }
    await_reason(lab, max(causes.values()), "cannot schedule its pod")
    for cause, run in causes.items():
        shown = lab.finish(run)
        assert (shown["state"], cause in shown["reason"]) == ("failed", True), shown["reason"]
    until(lambda: not staying_pods(kubernetes))
    lab("pool", "set", "k8s", "image=none")
    assert "runs only images" in lab("submit", *small, status=3).stderr


def test_a_job_that_takes_too_much_memory_is_told_so(kubernetes, lab):
    add_pool(lab, kubernetes)
    run = lab.submit(*SMALL, "--", "python3", "-c", "print('before'); held = b'x' * (1 << 30); input()")
    assert (lab.finish(run)["state"], lab.logs(run)) == ("out_of_memory", "before\n")


def test_a_job_that_is_started_again_to_be_lent_a_python_keeps_its_place(kubernetes, lab):
    add_pool(lab, kubernetes, f"python-image={PYTHON}", f"shared={lab.folder}")
    gate, whole = lab.gate(), (*SMALL, "--nodes", 2, "--gpus", 4)
    lab.submit(*whole, *gate.command())
    first = lab.submit(*whole, "--image", BUSYBOX, "--", "true")
    second = lab.submit(*whole, "--", "sleep", 600)
    gate.open()
    lab.reach(second, "running")
    assert (lab.show(first)["state"], len(lab.show(first)["attempts"])) == ("completed", 2)
    pod = kubernetes.get("pods", f"-lrota/attempt={second}.1")[0]["spec"]
    able = kubernetes.get("nodes")[0]["status"].get("features", {}).get("supplementalGroupsPolicy")
    assert pod["securityContext"].get("supplementalGroupsPolicy") == ("Strict" if able else None)
    assert [each["env"] for each in pod["initContainers"]] == [[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]]
