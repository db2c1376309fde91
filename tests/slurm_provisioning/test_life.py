"""One cluster's whole life, on machines that have real packages, daemons and cgroups, and no systemd or NFS."""

import json
import re
import time

import pytest

from tests.support import lab
from tests.support.lab_hosts import LabHosts, Someone

CONFIG = '[server]\nshared = true\nlisten = "127.0.0.1:0"\ngrace = "1s"\n'
# Slurm's own defaults would make a test wait for minutes.
PROMPT = (
    "KillWait=2",
    "SlurmdTimeout=12",
    "TCPTimeout=1",
    "AuthInfo=cred_expire=10",
    "SchedulerParameters=batch_sched_delay=0,sched_interval=1",
)
CREATE = ("cluster", "create", "lab", "--hosts=ops@a,ops@b,ops@c", "--compute=b,c", "--shared=/mnt/lab", *PROMPT)
TWO_CARDS = """
for minor in 0 1; do
    mknod -m 666 /dev/nvidia$minor c 240 $minor
    cards+="<gpu><product_name>NVIDIA A100</product_name><minor_number>$minor</minor_number></gpu>"
done
printf '#!/bin/sh\\necho "<nvidia_smi_log>%s</nvidia_smi_log>"' "$cards" | install /dev/stdin /usr/bin/nvidia-smi
"""
OPEN_PAGE = """
import httpx2, json, re, sys
link, path, fields = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
origin = link.partition("/sign-in")[0]
browser = httpx2.Client(base_url=origin, headers={"Origin": origin}, timeout=120, follow_redirects=True)
key = re.search(r'name="form_key" value="(.*?)"', browser.post("/sign-in", data={"link": link}).text)[1]
print((browser.post(path, data={"form_key": key, **fields}) if fields else browser.get(path)).raise_for_status().text)
"""


def until(condition, timeout=60):
    """Each look starts programs, and without a rest those would take a core from the hosts."""
    return lab.until(lambda: condition() or time.sleep(0.4), timeout)


class Story:
    def __init__(self, hosts, home, bin_folder):
        self.hosts = hosts
        keys = {name: hosts.add_person(name, uid) for name, uid in (("alice", 2001), ("bob", 2002), ("carol", 2003))}
        hosts.add_hosts("abcd", keys["alice"])
        hosts["b"](TWO_CARDS)
        self.root, self.alice, self.bob, self.carol = (
            Someone(hosts.desk, home, bin_folder, each) for each in ("root", *keys)
        )
        self.root("team", "add", "vision")
        self.root("user", "add", "alice", "--admin")
        self.root("user", "add", "bob", "--team", "vision")
        self.alice("key", "add", ".ssh/id_ed25519.pub")
        self.bob("key", "add", ".ssh/id_ed25519.pub")

    def slurm(self, line, **options):
        """As bob, on the login node."""
        return self.bob.ssh("a", line, **options).stdout.strip()

    def console(self, path, **fields):
        """As alice, from the desk, which alone can reach the server."""
        return self.alice.execute(
            "python", "-c", OPEN_PAGE, self.alice.json("console")["url"], path, json.dumps(fields)
        ).stdout

    def native(self, name, state):
        def found():
            runs = self.bob.json("ls", "--all")
            return next((run for run in runs if (run["name"], run["state"]) == (name, state)), None)

        return until(found, 120)

    def nodes(self):
        return {node["name"]: node["state"] for node in self.bob.json("nodes") if node["pool"] == "lab"}

    def bad_hosts_stop_it_before_any_change(self):
        hosts = self.hosts
        hosts["a"]("useradd --uid 3000 bob")
        hosts["b"]("mkdir /etc/slurm; touch /etc/slurm/slurm.conf")
        hosts["c"]("mkdir /var/log/slurm; touch /var/log/slurm/old.log; echo 'filer:/lab /mnt/lab nfs4' >/etc/fstab")
        hosts["c"]("mkdir /mnt/aside; mount --bind /mnt/lab /mnt/aside; umount /mnt/lab")
        said = self.alice(*CREATE, "--yes", status=3).stderr
        assert "ops@c: an earlier Slurm left files in /var/log/slurm" in said
        assert "ops@c: /mnt/lab is in its /etc/fstab, and is not mounted" in said
        assert "ops@a: bob has uid 3000 there, and 2002 on the server's machine" in said
        assert "ops@b: it has Slurm already (/etc/slurm/slurm.conf)" in said
        hosts["a"]("userdel bob")
        hosts["b"]("rm -r /etc/slurm")
        hosts["c"]("rm -r /var/log/slurm; mount --bind /mnt/aside /mnt/lab")

        hosts["d"]("mv /etc/sudoers.d/ops /root")
        hosts.desk("echo 'StrictHostKeyChecking no' >~alice/.ssh/config")
        stranger = f"ops@{hosts['c'].address}"
        said = self.alice("cluster", "create", "lab", f"--hosts=ops@d,ops@a:23,{stranger}", "-y", status=3).stderr
        assert "ops@d: the login needs sudo with no password" in said
        assert "ops@a:23: ssh: connect to host a port 23: Connection refused" in said
        assert f"{stranger}: its host key is unknown or has changed" in said
        hosts["d"]("mv /root/ops /etc/sudoers.d")

        said = self.alice("cluster", "create", "lab", "--hosts=ops@a,ops@b", "--shared=/srv", "-y", status=3).stderr
        assert "ops@b: its /srv is not the same folder as a's" in said
        for name in "abcd":
            assert not hosts[name]("ls -A /etc /srv /mnt/lab | grep -E 'rota-|munge' || true")
        unasked = self.alice("cluster", "create", "lab", "--hosts=ops@b", status=2)
        assert "a shell on b, the login node, can use its GPUs" in unasked.stdout
        assert self.alice.json("cluster", "status") == []

    def it_is_made_despite_an_interruption(self):
        with self.alice.start(*CREATE, "--yes") as first:
            assert any("installing Slurm" in line for line in first.stderr)
            until(lambda: self.hosts["b"]("cat /etc/rota-cluster || true"))
            self.hosts.desk('kill -9 "$1"', self.root.json("server", "status")["pid"])
            first.kill()
        self.root("server", "start")
        assert self.alice.json("cluster", "status", "lab")["state"] == "unfinished"
        made = self.alice(*CREATE, "--yes", timeout=600)
        assert "b (10.88.0.3) is for compute" in made.stdout
        assert "2 x NVIDIA A100" in made.stdout
        assert "c: starting Slurm." in made.stderr
        self.alice("pool", "set", "lab", "poll=2s", "price.cpu=36", "price.gpu=360")
        until(lambda: self.nodes() == {"b": "up", "c": "up"})

    def a_user_runs_jobs_through_rota_and_through_slurm(self):
        bob = self.bob
        run = bob.submit(
            "--pool=lab", "--nodes=2", "--cpus=1", "--memory=200M", "--", "sh", "-c", "echo $(id -un)@$(hostname)"
        )
        assert bob.finish(run)["state"] == "completed"
        assert sorted(word for word in bob.logs(run).split() if "@" in word) == ["bob@b", "bob@c"]
        self.slurm("sbatch --job-name=own --nodes=2 --output=own.out --wrap='srun hostname; sleep 1'")
        own = self.native("own", "completed")
        assert sorted(self.slurm("cat own.out").split()) == own["nodes"] == ["b", "c"]
        assert (own["user"], own["team"], own["exit_code"]) == ("bob", "vision", 0)
        assert bob.json("credits")["spent"] == pytest.approx(own["cost"] + bob.show(run)["cost"])
        assert own["cost"] > 0
        assert len(bob.json("ls", "--all")) == 2
        assert "Slurm" in bob("logs", own["id"], status=4).stderr
        assert "use scontrol" in bob("requeue", own["id"], status=3).stderr

    def users_are_confined_and_admins_are_not(self):
        assert "password is required" in self.bob.ssh("a", "sudo -n true", status=1).stderr
        assert "Permission denied" in self.bob.ssh("b", "true", status=255).stderr
        assert self.alice.ssh("b", "sudo -n id -u; pwd").stdout.split() == ["0", "/mnt/lab/alice"]
        # The devices have no driver, so one that the job may open is said not to exist.
        said = self.slurm("srun --gres=gpu:1 cat /dev/nvidia0 /dev/nvidia1 2>&1", status=1)
        assert (said.count("No such device"), said.count("not permitted")) == (1, 1)

    def people_and_limits_are_carried_in(self):
        alice, bob = self.alice, self.bob
        self.hosts.desk("useradd --uid 2004 dave")
        self.hosts["a"]("useradd --uid 2004 --groups sudo dave")
        alice("user", "add", "dave")
        alice("user", "add", "carol")
        newcomer = self.carol.submit("--pool=lab", "--memory=200M", "--", "true")
        assert self.carol.finish(newcomer)["state"] == "completed"
        assert "a: dave is left out: that account has sudo there" in alice("cluster", "status").stdout
        assert self.hosts["a"]("ls /etc/ssh/rota-keys").split() == ["alice", "bob", "carol", "rota"]
        alice("limits", "set", "--user=bob", "gpueq=1")
        alice("limits", "set", "--team=vision", "total.runs=5")
        until(lambda: self.slurm("sacctmgr -nP list assoc account=vision user= format=grpjobs").startswith("5"))
        assert "QOSMaxGRESPerUser" in self.slurm("sbatch --gres=gpu:2 --wrap=true 2>&1", status=1)
        self.slurm("sbatch --job-name=holder --gres=gpu:1 --wrap='sleep 1000'")
        holder = self.native("holder", "running")
        assert self.slurm("srun --overlap --jobid=$(squeue -hn holder -o%i) hostname") == "b"
        assert "srun --overlap --jobid=" in bob("ssh", holder["id"], "true", status=3).stderr
        waiting = bob.submit(
            "--pool=lab", "--gpus=1", "--env=ROTA_SIMULATED_GPUS=1", "--cpus=1", "--memory=200M", "--", "true"
        )
        until(lambda: f"{holder['id']}" in bob.show(waiting)["reason"])
        assert "in use by run" in alice("cluster", "delete", "lab", "--yes", status=3).stderr
        bob("cancel", holder["id"])
        assert [bob.finish(each)["state"] for each in (holder["id"], waiting)] == ["cancelled", "completed"]

        alice("limits", "set", "--team=vision", "total.monthly_credits=0")
        until(lambda: "SubmitJob" in self.slurm("sbatch --test-only --wrap=true 2>&1", status=None))
        alice("limits", "set", "--team=vision", "total.monthly_credits=none")
        until(lambda: "to start at" in self.slurm("sbatch --test-only --wrap=true 2>&1", status=None))

    def one_task_of_an_array_is_cancelled_alone(self):
        """The last task has the array's own number. So has the part of an array that waits."""
        submit = "sbatch --parsable --mem=100 --wrap='sleep 1000'"
        last, rest = self.slurm(f"{submit} -J pair --array=1-2; {submit} -J rest --array=1-9%1").split()
        until(lambda: [run["state"] for run in self.bob.json("ls")].count("running") == 3)
        doomed = [run for run in self.bob.json("ls") if re.search(rf"own job ({last}|{rest})\b", run["reason"])]
        assert sorted(run["state"] for run in doomed) == ["pending", "running"]
        self.bob("cancel", *(run["id"] for run in doomed))
        until(lambda: sorted(self.slurm("squeue --noheader --format=%j_%K").split()) == ["pair_1", "rest_1"])
        self.slurm("scancel --me")

    def access_is_taken_away_while_the_scheduler_is_in_trouble(self):
        alice, a, b = self.alice, self.hosts["a"], self.hosts["b"]
        alice("user", "set", "dave", "--admin")
        until(lambda: "dave" in b("getent group rota-admins"))
        a("mkdir /mnt/aside; mount --bind /mnt/lab /mnt/aside; umount --lazy /mnt/lab")
        alice("user", "remove", "carol")
        alice("user", "set", "dave", "--no-admin")
        until(lambda: "dave" not in b("getent group rota-admins"))
        assert "carol" not in a("ls /etc/ssh/rota-keys") + b("ls /etc/ssh/rota-keys")
        until(lambda: "/mnt/lab is not mounted there" in alice("cluster", "status").stdout)
        assert not a("ls -A /mnt/lab; mount --bind /mnt/aside /mnt/lab")

    def it_grows_and_outlives_a_node(self):
        alice, bob = self.alice, self.bob
        alice("pool", "set", "lab", "order=fairshare")
        self.hosts["d"]("useradd --uid 2002 --groups sudo --home-dir /mnt/lab/bob bob")
        plan = self.console("/admin/clusters/add-node/plan", name="lab", hosts="ops@d")
        assert "d (10.88.0.5) is for compute" in plan
        assert "on d, these are not admins and keep the sudo that they have: bob." in plan
        alice("cluster", "add-node", "lab", "ops@d", "--yes", timeout=600)
        assert "PriorityWeightFairShare = 100000" in self.slurm("scontrol show config")
        until(lambda: self.nodes() == {"b": "up", "c": "up", "d": "up"})
        alice("node", "drain", "d")
        stay_on_c = "hostname; [ $(hostname) != c ] || sleep 1000"
        self.slurm(f"sbatch --job-name=moved --exclude=b --mem=100 -o own --open-mode=append --wrap='{stay_on_c}'")
        run = int(bob("sbatch", "--parsable", "-plab", "--exclude=b", "--mem=200", f"--wrap={stay_on_c}").stdout)
        assert (bob.reach(run, "running")["nodes"], self.native("moved", "running")["nodes"]) == (["c"], ["c"])
        alice("node", "resume", "d")
        self.hosts["c"].switch_off()
        for moved in (self.native("moved", "completed"), bob.finish(run)):
            assert (moved["state"], moved["restarts"]) == ("completed", 1)
        assert self.slurm("cat own").split() == ["c", "d"]
        assert "lab is degraded" in alice("cluster", "status").stdout
        alice("cluster", "remove-node", "lab", "c", "--force")

    def a_node_is_drained_before_it_goes(self):
        self.slurm("sbatch --job-name=last --nodelist=d --wrap='until [ -e go ]; do sleep 0.1; done'")
        self.native("last", "running")
        with self.alice.start("cluster", "remove-node", "lab", "d") as removal:
            assert any("waiting for 1 job" in line for line in removal.stderr)
            self.slurm("touch go")
            assert "d is removed" in removal.stderr.read()
        self.native("last", "completed")
        assert not self.hosts["d"]("command -v slurmd || true")
        before = self.hosts["b"]("cat /run/slurmd.pid")
        self.console("/admin/clusters/restart", name="lab")
        until(lambda: self.alice.json("cluster", "status", "lab")["state"] == "up", 120)
        assert self.hosts["b"]("cat /run/slurmd.pid") != before
        assert "2 × NVIDIA A100" in self.console("/admin/clusters")  # noqa: RUF001
        until(lambda: self.nodes() == {"b": "up"})
        assert "own" in self.slurm("sacct --noheader --format=jobname")

    def its_successor_finds_the_files(self):
        alice, bob = self.alice, self.bob
        history, files = bob.json("ls", "--all"), sorted(self.hosts.shared.glob("*/[!.]*"))
        alice("cluster", "delete", "lab", "--yes", timeout=300)
        assert not self.hosts["a"](
            "ls /etc /usr/bin /var/lib /var/lib/mysql | grep -E 'sbatch|slurm|munge|rota-' || true"
        )
        bob.ssh("a", "true", status=255)
        assert (bob.json("ls", "--all"), sorted(self.hosts.shared.glob("*/[!.]*"))) == (history, files)
        alice("cluster", "create", "again", "--hosts=ops@a", "--shared=/mnt/lab", "--yes", timeout=600)
        assert self.slurm("srun cat own").split() == ["c", "d"]
        assert self.slurm("sacct --allocations --noheader --starttime=now-1day --format=jobname").split() in (
            [],
            ["cat"],
        )


@pytest.mark.timeout(1500)
def test_machines_become_a_cluster_and_give_way_to_another(public_path, public_bin):
    home = public_path / "home"
    home.mkdir()
    (home / "config.toml").write_text(CONFIG)
    with LabHosts(public_path) as hosts:
        story = Story(hosts, home, public_bin)
        story.bad_hosts_stop_it_before_any_change()
        story.it_is_made_despite_an_interruption()
        story.a_user_runs_jobs_through_rota_and_through_slurm()
        story.users_are_confined_and_admins_are_not()
        story.people_and_limits_are_carried_in()
        story.one_task_of_an_array_is_cancelled_alone()
        story.access_is_taken_away_while_the_scheduler_is_in_trouble()
        story.it_grows_and_outlives_a_node()
        story.a_node_is_drained_before_it_goes()
        story.its_successor_finds_the_files()
    assert "Traceback" not in (home / "server.log").read_text()
