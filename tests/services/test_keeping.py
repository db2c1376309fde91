import os
import signal
import socket

from rota.cli.output import seconds_between
from tests.services.served import Served, apply
from tests.support.lab import until


def test_no_request_fails_while_a_replica_is_killed_and_the_service_is_updated_and_scaled(lab):
    chat = Served(lab, "chat", replicas=2)
    with chat.under_load() as answers:
        victim = answers[0]
        os.kill(victim["pid"], signal.SIGKILL)
        assert lab.finish(victim["run"])["kind"] == "service"
        old = {each["run"] for each in chat.wait()["replicas"]}
        assert len(old - {victim["run"]}) == 2

        with chat.opened("/stream/go") as stream:
            assert stream.readline() == b"first\n"
            chat.apply({"VERSION": "2", "LOADING": "0.3"})
            until(lambda: len(chat.runs() - old) == 2 and chat.runs("draining"))
            (lab.folder / "go").touch()
            assert stream.read() == b"last\n"
        assert chat.wait()["revision"] == 2
        assert {chat.ask().seen["version"] for _ in range(4)} == {"2"}
        assert {lab.finish(run)["reason"] for run in old} == {"Replaced by a newer revision."}

        lab("service", "scale", "chat", "1")
        until(lambda: len(chat.view()["replicas"]) == 1)

    (last,) = chat.runs()
    lab.kill_server()
    assert chat.wait()["url"] == chat.url
    assert chat.ask().seen["run"] == last
    lab("service", "scale", "chat", "0")
    lab.finish(last)
    assert chat.ask().status == 503
    lab("delete", "-t", "service", "-n", "chat")
    assert chat.ask().status == 404


def test_a_broken_update_backs_off_while_the_old_replica_serves_and_a_sick_one_is_replaced(lab):
    chat = Served(lab, "chat", health={"path": "/health", "period": "1s", "failures": "2"})
    (first,) = chat.runs()
    with chat.under_load() as answers:
        chat.apply(run="echo no such model >&2; exit 3")
        assert "Exited with status 3" in lab("service", "wait", "chat", status=1).stderr
        until(lambda: chat.view()["failures"] >= 3)
        tries = sorted((run for run in lab.json("ls", "--all") if run["id"] != first), key=lambda run: run["id"])
        assert seconds_between(tries[1]["ended_at"], tries[2]["submitted_at"]) >= 1
        assert {each["run"] for each in answers} == {first}
        chat.apply()
        assert chat.wait()["failures"] == 0

    (second,) = chat.runs()
    (lab.folder / f"sick.{second}").touch()
    assert "health checks in a row: GET /health gave status 500" in lab.finish(second)["reason"]
    assert chat.ask().seen["run"] > second


def test_a_replica_that_holds_a_volume_or_a_fixed_port_makes_way_for_its_successor(lab):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    lab("volume", "create", "cache", "--size", "16M")
    stored = Served(lab, "stored", volumes=[f"cache:{lab.folder}/cache"])
    fixed = Served(lab, "fixed", servicePort=port, envs={"FIXED_PORT": port})
    for service in (stored, fixed):
        with service.under_load():
            service.apply({"VERSION": "2"})
            assert service.wait()["failures"] == 0
        assert service.ask().seen["version"] == "2"

    assert "one writer at a time" in lab("service", "scale", "stored", "2", status=2).stderr
    lab("service", "scale", "fixed", "2")
    assert "must use $PORT" in lab("service", "wait", "fixed", status=1).stderr
    for service in (stored, fixed):
        lab("delete", "-t", "service", "-n", service.name)
    until(lambda: not lab.json("ls"))


def test_an_update_with_no_room_for_a_spare_names_the_way_out(lab):
    chat = Served(lab, "chat", resources={"requests": {"gpu": "4"}})
    (old,) = chat.runs()
    chat.apply({"VERSION": "2"})
    until(lambda: f"`rota cancel {old}`" in chat.view()["summary"])
    lab("cancel", old)
    assert chat.ask().seen["version"] == "2"


def test_a_worker_needs_no_port_and_one_that_never_listens_is_given_up(lab):
    apply(lab, "service", "worker", {"run": "exec sleep 1000", "ingress": {"enabled": "false"}})
    apply(lab, "service", "deaf", {"run": "exec sleep 1000", "health": {"startup": "1s"}})
    (worker,) = lab.json("service", "wait", "worker")["replicas"]
    assert "not ready within 1s: nothing listens on $PORT" in lab("service", "wait", "deaf", status=1).stderr
    assert "has no URL" in lab("service", "token", "worker", status=3).stderr
    lab("service", "restart", "worker")
    assert lab.json("service", "wait", "worker")["replicas"][0]["run"] > worker["run"]

    overlapping = {"run": "true", "ingress": {"path": "/deaf/inner"}}
    assert "overlaps /deaf" in apply(lab, "service", "other", overlapping, status=3).stderr
    too_large = {"run": "true", "resources": {"requests": {"gpu": "9"}}}
    assert "can never fit" in apply(lab, "service", "other", too_large, status=3).stderr
    lab("delete", "-t", "service", "-n", "worker")
    lab("delete", "-t", "service", "-n", "deaf")
    until(lambda: not lab.json("ls"))


def test_a_service_runs_as_its_owner_and_is_theirs_alone(shared):
    bob, carol = shared.bob, shared.carol
    chat = Served(bob, "chat")
    assert os.stat(f"/proc/{chat.ask().seen['pid']}").st_uid == bob.user.pw_uid
    tokens = [each.token() for each in (bob, carol, shared.alice)]
    assert [chat.ask(headers={"Authorization": f"Bearer {each}"}).status for each in tokens] == [200, 403, 200]
    assert carol.json("service", "list") == []
    carol("service", "token", "chat", status=5)
    shared.alice("service", "scale", "chat", "2", status=5)

    renewed = bob("service", "token", "chat", "--renew").stdout.strip()
    assert (chat.ask().status, chat.ask(headers={"Authorization": f"Bearer {renewed}"}).status) == (401, 200)

    shared("service", "scale", "chat", "0")
