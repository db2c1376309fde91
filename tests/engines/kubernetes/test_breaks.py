"""Losing a node, a pod, the server, or the pool's credentials."""

import json

from tests.engines.kubernetes.pools import SMALL, add_pool, await_reason, make_claim, nodes, staying_pods
from tests.support.lab import until

# It counts from its checkpoint. Every attempt that is alive writes in `trace`.
COUNTING = """
count=$(cat checkpoint 2>/dev/null || echo 0); echo "from $count"
until [ $ROTA_RESTARTS = 1 ] && [ $((left += 1)) -gt 10 ]; do
    echo $((count += 1)) > draft; mv draft checkpoint; echo $ROTA_RESTARTS >> trace; sleep 0.1
done
"""


def test_killing_a_kubelet_leads_to_a_requeue_that_resumes_with_the_first_attempt_gone(kubernetes, lab, tmp_path):
    add_pool(lab, kubernetes, f"scratch={make_claim(kubernetes, tmp_path / 'claim')}", "lost-after=8s")
    run = lab.submit(*SMALL, "--gpus", 1, "--", "sh", "-c", COUNTING)
    (lost,) = lab.reach(run, "running")["nodes"]
    until(lambda: lab.logs(run) and list(tmp_path.glob("claim/*/runs/*/folder/trace")))
    with kubernetes.without_kubelet(lost):
        assert await_reason(lab, run, f"Node {lost} has stopped reporting")["state"] == "running"
        shown = lab.finish(run)
        assert nodes(lab)[lost]["state"] == "closed"
    assert (shown["state"], shown["restarts"], lost in shown["nodes"]) == ("completed", 1, False)
    trace = (lab.folder / "trace").read_text().split()
    assert trace == ["0"] * (len(trace) - 10) + ["1"] * 10
    resumed = int((lab.folder / "checkpoint").read_text()) - 10
    assert (lab.logs(run), resumed > 0) == (f"from 0\nfrom {resumed}\n", True)
    until(lambda: not kubernetes.get("pods"))


def test_an_evicted_member_takes_its_gang_back_to_the_queue_after_it_has_saved(kubernetes, lab):
    add_pool(lab, kubernetes)
    script = "[ $ROTA_RESTARTS = 1 ] && exit; trap 'echo saved; exit 1' TERM; echo ready; sleep 600 & wait"
    run = lab.submit(*SMALL, "--nodes", 2, "--", "sh", "-c", script)
    until(lambda: lab.logs(run).count("ready") == 2)
    (_, second) = staying_pods(kubernetes)
    kubernetes.kubectl("delete", "pod", second["metadata"]["name"], "--wait=false")
    shown = lab.finish(run)
    assert (shown["state"], shown["restarts"], lab.logs(run).count("saved")) == ("completed", 1, 2)


def test_killing_the_server_loses_no_line_even_of_a_job_that_ends_meanwhile(kubernetes, lab):
    """It writes more than a kubelet keeps."""
    add_pool(lab, kubernetes, f"shared={lab.folder}")
    wait = "until [ -e {} ]; do sleep 0.05; done".format
    script = f"seq 1 500000; {wait('a')}; seq 500001 1000000; {wait('b')}; seq 1000001 2000000; touch done; exit 3"
    run = lab.submit(*SMALL, "--", "sh", "-c", script)
    lab.reach(run, "running")
    (lab.folder / "a").touch()
    lab.kill_server()
    until(lambda: lab.logs(run).endswith("\n1000000\n"))
    lab.kill_server()
    (lab.folder / "b").touch()
    until((lab.folder / "done").exists)
    shown = lab.finish(run)
    assert (shown["exit_code"], len(shown["attempts"])) == (3, 1)
    whole = lab.logs(run) == "".join(f"{number}\n" for number in range(1, 2_000_001))
    assert whole


def test_credentials_from_a_command_are_got_again_when_they_stop_working(kubernetes, lab, tmp_path):
    def issue(secret):
        """A token that lasts as long as that secret."""
        kubernetes.kubectl("create", "secret", "generic", secret)
        status = {"token": kubernetes.token("--bound-object-kind=Secret", f"--bound-object-name={secret}")}
        (tmp_path / "credential").write_text(
            json.dumps({"apiVersion": kind, "kind": "ExecCredential", "status": status})
        )
        return status["token"]

    kind = "client.authentication.k8s.io/v1"
    command = {"apiVersion": kind, "command": "cat", "args": [str(tmp_path / "credential")]}
    old = issue("old")
    add_pool(lab, kubernetes, kubeconfig=kubernetes.write_kubeconfig(tmp_path / "config", {"exec": command}))
    issue("new")
    kubernetes.kubectl("delete", "secret", "old")
    stale = kubernetes.write_kubeconfig(tmp_path / "stale", {"token": old})
    until(lambda: not kubernetes.kubectl("get", "nodes", f"--kubeconfig={stale}", status=None))
    assert lab.finish(lab.submit(*SMALL, "--", "true"))["state"] == "completed"


def test_a_pool_that_could_not_work_is_refused_with_a_hint(kubernetes, lab, tmp_path):
    said = add_pool(lab, kubernetes, "namespace=default", status=3).stderr
    assert "may not create pods, delete pods, create pods/portforward, get pods/portforward." in said
    assert "`rota pool role --namespace default | kubectl apply -f -`" in said
    admin = kubernetes.folder / "outside.conf"
    assert "no namespace absent" in add_pool(lab, kubernetes, "namespace=absent", kubeconfig=admin, status=3).stderr
    (tmp_path / "torn").write_text("clusters: [")
    causes = {
        tmp_path / "absent": "No such file",
        tmp_path / "torn": f"no credentials could be had from {tmp_path}/torn",
        kubernetes.write_kubeconfig(tmp_path / "wrong", {"token": "wrong"}): "does not accept its credentials",
    }
    for kubeconfig, cause in causes.items():
        assert cause in add_pool(lab, kubernetes, kubeconfig=kubeconfig, status=1).stderr
    assert [pool["name"] for pool in lab.json("pool", "list")] == ["local"]
