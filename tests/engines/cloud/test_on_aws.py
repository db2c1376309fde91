"""Real SkyPilot, with moto as AWS and an sshd behind each instance."""

import time
from datetime import datetime

import pytest

from tests.support.clouds import SERVER
from tests.support.lab import until
from tests.support.minio import Minio

pytestmark = pytest.mark.timeout(600)

WAIT = "until [ -e /tmp/go ]; do sleep 0.1; done"
H100S = ("--pool", "aws", "--gpus", "H100:8")


def moment(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def let_go(aws):
    for machine in aws.instances():
        (aws.disk(machine) / "tmp/go").touch()


def start_machine(aws, **tags):
    specification = [{"ResourceType": "instance", "Tags": [{"Key": key, "Value": it} for key, it in tags.items()]}]
    answer = aws.ec2("run_instances", ImageId="ami-12c6146b", MinCount=1, MaxCount=1, TagSpecifications=specification)
    return answer["Instances"][0]["InstanceId"]


def assert_nothing_is_left(lab):
    assert lab.aws.instances() == []
    assert lab.json("credits")["held"] == 0


def test_a_machine_is_set_up_for_training_before_its_job_starts(lab, aws):
    lab.add_pool()
    job = """
        [ $(ulimit -Sn) = $(ulimit -Hn) ] && echo all the files
        python -c 'import os, sysconfig; print(os.access(sysconfig.get_path("purelib"), os.W_OK))'
        pip --version | cut -c-3; cat /etc/apt/apt.conf.d/* /var/log/systemctl
    """
    lines = lab("run", "--pool", "aws", "--time", "1h", "--", "sh", "-c", job).stdout.splitlines()
    assert lines[:4] == ["all the files", "True", "pip", 'APT::Periodic::Enable "0";']
    assert "set-property --runtime user-1000.slice TasksMax=infinity" in lines


def test_a_job_rents_a_machine_outlives_the_server_and_leaves_only_its_results(lab, aws):
    lab.add_pool()
    offers = lab.json("offers", "--gpus", "h100:8")
    assert [(each["type"], each["spot"], each["price"]) for each in offers] == [
        ("p5.48xlarge", True, 18),
        ("p5.48xlarge", False, 54),
    ]
    assert "pool aws has" in lab("submit", *H100S, "--time", "10h", "--", "true", status=3).stderr

    (lab.folder / "input").write_text("shipped\n")
    lab("secret", "set", "TOKEN", stdin="hush")
    job = (
        f"cat input; echo $TOKEN $CUDA_VISIBLE_DEVICES; {WAIT}; echo new >made; echo kept >$ROTA_OUTPUTS/model; exit 7"
    )
    run = lab.submit(*H100S, "--time", "1h", "--secret", "TOKEN", "--", "sh", "-c", job)
    until(lambda: lab.show(run)["state"] == "running", 200)
    assert lab.json("credits")["held"] == 54
    assert lab("exec", run, "--", "id", "-un").stdout == "ubuntu\n"

    (machine,) = aws.instances()
    owner = machine["Tags"]["rota-owner"]
    assert (machine["InstanceType"], machine["Tags"]["rota-attempt"]) == ("p5.48xlarge", f"{run}-1")
    assert "IamInstanceProfile" not in machine
    groups = aws.ec2("describe_security_groups")["SecurityGroups"]
    assert [each["GroupName"] for each in machine["NetworkInterfaces"][0]["Groups"]] == [f"rota-{owner}"]
    admitted = [it["CidrIp"] for group in groups for rule in group["IpPermissions"] for it in rule["IpRanges"]]
    assert admitted == [f"{SERVER}/32"]

    lab.kill_server()
    let_go(aws)
    until((aws.disk(machine) / "rota/done").exists)
    start_machine(aws, **{"rota-owner": owner, "rota-attempt": "999-1"})
    others = {start_machine(aws, Name="untagged"), start_machine(aws, **{"rota-owner": "0", "rota-attempt": "999-1"})}

    ended = lab.finish(run)
    assert (ended["state"], ended["exit_code"], ended["restarts"]) == ("failed", 7, 0)
    assert lab.logs(run) == "shipped\nhush 0,1,2,3,4,5,6,7\n"
    assert (lab.folder / "made").read_text() == "new\n"
    assert [each["name"] for each in lab.json("artifacts", run)] == ["model"]
    assert machine["InstanceId"] not in [each["InstanceId"] for each in aws.instances()]
    until(lambda: {each["InstanceId"] for each in aws.instances()} == others, 200)

    paid_for = ended["cost"] / 54 * 3600
    end = moment(ended["ended_at"])
    assert end - moment(ended["started_at"]) < paid_for < end - moment(ended["submitted_at"])
    assert lab.json("credits")["held"] == 0


@pytest.mark.slow
def test_a_launch_that_is_cancelled_or_whose_server_dies_leaves_no_machine(lab, aws):
    lab.add_pool()
    (aws.folder / "frozen").touch()
    run = lab.submit("--pool", "aws", "--", "true")
    until(aws.instances)
    lab("cancel", run)
    ended = lab.finish(run)
    assert (ended["state"], ended["started_at"]) == ("cancelled", None)
    assert ended["cost"] > 0
    assert_nothing_is_left(lab)

    run = lab.submit("--pool", "aws", "--", "echo", "once")
    (first,) = until(aws.instances)
    lab.kill_server()
    lab("server", "start")
    until(lambda: first["InstanceId"] not in [each["InstanceId"] for each in aws.instances()])
    (aws.folder / "frozen").unlink()
    ended = lab.finish(run)
    assert (ended["state"], len(ended["attempts"]), lab.logs(run)) == ("completed", 2, "once\n")
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_what_the_cloud_refuses_is_the_runs_reason_and_costs_nothing(lab, aws):
    lab.add_pool("regions=us-east-1,us-west-2")
    for name, text, reason in [
        ("fault", "InsufficientInstanceCapacity\nWe do not have enough", "AWS has no capacity"),
        ("fault", "VcpuLimitExceeded\nYou have asked for more vCPUs than 0", "quota at AWS is too low"),
        ("denied", "", "does not accept the server's credentials"),
    ]:
        (aws.folder / name).write_text(text)
        ended = lab.finish(lab.submit(*H100S, "--time", "1h", "--", "true"))
        assert (ended["state"], ended["cost"], lab.json("credits")["held"]) == ("failed", 0, 0)
        assert reason in ended["reason"]
    assert "aws configure" in lab.add_pool(name="second", status=3).stderr

    (aws.folder / "denied").unlink()
    (aws.folder / "fault").write_text("InsufficientInstanceCapacity\nWe do not have enough\nus-east-1")
    run = lab.submit(*H100S, "--time", "1h", "--", "sleep", "1000")
    until(lambda: lab.show(run)["state"] == "running", 200)
    assert (aws.instances()[0]["Placement"]["AvailabilityZone"][:-1], lab.json("credits")["held"]) == ("us-west-2", 72)
    lab("cancel", run)
    assert lab.finish(run)["state"] == "cancelled"
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_a_lost_spot_machine_means_a_requeue(lab, aws):
    lab.add_pool()
    job = 'echo "try $ROTA_RESTARTS"; [ "$ROTA_RESTARTS" = 1 ] || sleep 1000'
    run = lab.submit(*H100S, "--preemptible", "--time", "1h", "--", "sh", "-c", job)
    until(lambda: lab.logs(run), 200)
    (machine,) = aws.instances()
    assert (machine["InstanceLifecycle"], lab.json("credits")["held"]) == ("spot", 18)
    aws.ec2("terminate_instances", InstanceIds=[machine["InstanceId"]])
    ended = lab.finish(run)
    assert (ended["state"], ended["restarts"]) == ("completed", 1)
    assert "took its machine away" in ended["attempts"][0]["reason"]
    assert [line for line in lab.logs(run).splitlines() if line.startswith("try")] == ["try 0", "try 1"]
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_machines_halt_without_their_server_which_later_starts_them_for_their_results(lab, aws):
    lab.add_pool("backstop=8s")
    job = f"{WAIT}; echo done | tee made"
    paid = lab.submit("--pool", "aws", "--time", "1h", "--", "sh", "-c", job)
    endless = lab.submit("--pool", "aws", "--", "sh", "-c", "echo half >$ROTA_OUTPUTS/work; sleep 1000")
    until(lambda: lab.show(paid)["state"] == lab.show(endless)["state"] == "running", 200)
    lab.kill_server()

    (halted,) = until(lambda: aws.instances(["stopped"]))
    assert halted["Tags"]["rota-attempt"] == f"{endless}-1"
    let_go(aws)
    until(lambda: len(aws.instances(["stopped"])) == 2)
    halted_by = time.time()

    ended = lab.finish(paid)
    assert (ended["state"], lab.logs(paid), (lab.folder / "made").read_text()) == ("completed", "done\n", "done\n")
    assert moment(ended["ended_at"]) < halted_by
    assert "halted itself" in until(lambda: lab.show(endless)["attempts"][0]["reason"], 200)
    lab("cancel", endless)
    lab.finish(endless)
    assert [each["name"] for each in lab.json("artifacts", endless)] == ["work"]
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_a_job_on_two_machines_and_one_that_loses_the_second(lab, aws):
    lab.add_pool()
    job = "echo $ROTA_NODE_RANK of $ROTA_NODES at $MASTER_ADDR; [ $ROTA_RESTARTS = 1 ] || sleep 1000"
    job += "; echo shard >$ROTA_OUTPUTS/$ROTA_NODE_RANK"
    run = lab.submit("--pool", "aws", "--nodes", "2", "--", "sh", "-c", job)
    until(lambda: lab.logs(run).count("\n") == 2, 200)
    first, second = sorted(aws.instances(), key=lambda each: each["Tags"]["ray-node-type"])
    nodes = f"rota-{run}-0,rota-{run}-1"
    assert sorted(lab.logs(run).splitlines()) == [f"{n} of {nodes} at {first['PrivateIpAddress']}" for n in (0, 1)]
    aws.ec2("terminate_instances", InstanceIds=[second["InstanceId"]])
    ended = lab.finish(run)
    assert (ended["state"], ended["restarts"]) == ("completed", 1)
    assert sorted(each["name"] for each in lab.json("artifacts", run)) == ["0", "1"]
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_a_reservation_can_be_entered_and_its_files_outlast_it(lab, aws):
    lab.add_pool()
    run = int(lab("reserve", "--pool", "aws", "--name", "box").stdout)
    until(lambda: lab.show(run)["state"] == "running", 200)
    lab("exec", "box", "--", "sh", "-c", "cat >notes", stdin="mine")
    assert lab("ssh", "box", stdin='echo "[$ROTA_WORKSPACE]"; cat notes').stdout == "[]\nmine"
    lab("retire", "box", stdin="y\n")
    lab.finish(run)
    assert [(each["name"], each["size"]) for each in lab.json("artifacts", run)] == [("notes", 4)]
    assert lab("run", "--pool", "aws", "--", "sh", "-c", "rev; exit 3", stdin="abc\n", status=3).stdout == "cba\n"
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_a_machine_whose_results_cannot_be_brought_back_is_stopped_and_kept(lab, aws):
    lab.add_pool()
    ended = lab.finish(lab.submit("--pool", "aws", "--", "sh", "-c", "cd $ROTA_OUTPUTS; touch sealed; chmod 0 sealed"))
    assert ended["state"] == "failed"
    assert "keeps its disk for 7 days" in ended["reason"]
    lab("pool", "login", "aws")
    (machine,) = aws.instances()
    assert machine["State"]["Name"] == "stopped"
    assert f"{ended['id']}-1" in lab("doctor", status=None).stdout
    assert "Results are left" in lab("pool", "remove", "aws", status=3).stderr
    aws.ec2("terminate_instances", InstanceIds=[machine["InstanceId"]])
    lab("pool", "remove", "aws")


@pytest.mark.slow
def test_a_spot_machine_runs_on_until_the_server_can_take_its_results(lab, aws):
    lab.add_pool("backstop=100s")
    run = lab.submit("--pool", "aws", "--preemptible", "--", "sh", "-c", f"{WAIT}; echo 1 >$ROTA_OUTPUTS/model")
    until(lambda: lab.show(run)["state"] == "running", 200)
    (obstacle := lab.home / "pools/aws/aws" / f"{run}.1/artifacts.file").mkdir()
    let_go(aws)
    until(lambda: "cannot be stopped" in lab.show(run)["reason"])
    assert f"running machines whose rota-attempt tag is {run}-1" in lab("doctor", status=None).stdout
    obstacle.rmdir()
    ended = lab.finish(run)
    assert (ended["state"], ended["reason"]) == ("completed", "Exited with status 0.")
    assert [each["name"] for each in lab.json("artifacts", run)] == ["model"]
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_a_bucket_has_a_jobs_writes_before_its_machine_goes(lab, aws):
    lab.add_pool()
    with Minio() as minio, minio.reachable_from(aws.pid, "127.0.0.1") as endpoint:
        bucket = minio.new_bucket().add_to(lab, endpoint=endpoint)
        bucket["in"] = b"data\n"
        run = lab.submit("--pool", "aws", "--bucket", "data:/data", "--", "sh", "-c", "rev </data/in >/data/out")
        ended = lab.finish(run)
        assert (ended["state"], bucket["out"]) == ("completed", b"atad\n"), ended["reason"]
    assert "cannot see /srv" in lab("submit", "--pool", "aws", "--mount", "/srv:/srv", "--", "true", status=3).stderr
    assert "no volumes" in lab("volume", "create", "disk", "--pool", "aws", "--size", "1G", status=3).stderr
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_a_machine_with_no_driver_fails_its_gpu_job_uncharged_and_the_pool_waits(lab, aws):
    lab.add_pool()
    run = lab.submit(*H100S, "--time", "1h", "--env", "ROTA_SIMULATED_GPUS=", "--", "echo", "ran")
    ended = until(lambda: (shown := lab.show(run))["ended_at"] and shown, 300)
    assert (ended["state"], ended["cost"], lab.logs(run)) == ("failed", 0, "")
    assert "there are no NVIDIA device files" in ended["reason"]
    assert "The GPUs of its machines cannot be used" in lab("doctor", status=1).stdout
    assert_nothing_is_left(lab)
