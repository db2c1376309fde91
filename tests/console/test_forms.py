"""Each form does what its command does, and refuses what is wrong in words."""

import asyncio
import re
import time

import pytest

from rota.model.limits import Scope
from rota.model.storage.buckets import Bucket, Location
from rota.model.storage.images import Image
from rota.server.demo import lab as past
from tests.console.test_guards import ROUTES
from tests.support.console import ConsoleClient
from tests.support.lab import FOUR_GPUS, until

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f laptop"
COMPUTE = "name: big\r\nversion: v1\r\ntype: compute\r\ncompute: {dataplane: hub, purpose: gpu}\r\n"
WORKFLOW = "name: flow\nversion: v1\ntype: workflow\nworkflow: {dag: [{name: a, spec: {run: sleep 1000}}]}"
SERVICE = "name: site\nversion: v1\ntype: service\nservice: {run: sleep 1000}"
PAGES = [path for method, path in ROUTES if method == "GET" and "1000" not in path]


def test_an_admin_runs_the_lab_from_the_console(shared):
    admin, bob = ConsoleClient.of(shared.alice), shared.bob.name
    for path in PAGES:  # as they are on the first day
        assert admin.read(path)
    assert "nothing to replay" in admin.send_form("/admin/scheduling/preview", {"pool": "local"}).text

    admin.do("/admin/teams/add", {"name": "vision", "weight": "2"})
    admin.do("/admin/teams/change", {"name": "vision", "aliases": "def-lab, cv"})
    admin.do("/admin/projects/add", {"name": "atlas", "team": "vision"})
    admin.do("/admin/people/add", {"name": "guest"})
    admin.do("/admin/people/change", {"name": bob, "teams": " vision, ", "admin": "on", "priority": "3"})
    admin.do("/admin/scheduling", {"pool": "local", "order": "fairshare", "priority.vision": "-5"})
    team = {"name": "vision", "members": [bob], "weight": 2, "priority": -5, "aliases": ["def-lab", "cv"]}
    assert shared.json("team", "list") == [team]
    assert [(each["admin"], each["priority"]) for each in shared.json("user", "list") if each["name"] == bob] == [
        (True, 3)
    ]

    admin.do("/admin/prices", {"pool": "local", "price.gpu": "1", "models": "h100=9\r\nV100=1"})
    models = {"models": "H100 = 4", "was:models": "h100=9\r\nV100=1"}
    admin.do("/admin/prices", {"pool": "local", "price.gpu": "$1.50", "budget": "1,000", **models})
    admin.do("/admin/pools/change", {"name": "local", "settings": "teams=vision"})
    (pool,) = shared.json("pool", "list")
    assert (pool["order"], pool["budget"], pool["teams"]) == ("fairshare", 1000, ["vision"])
    assert {key: price for key, price in pool["prices"].items() if price} == {"gpu": 1.5, "gpu.H100": 4}
    admin.do("/admin/grants", {"scope": "team vision", "amount": "50"})
    admin.do("/admin/grants", {"scope": "team vision", "amount": "-20"})
    admin.do("/admin/limits", {"scope": "team vision", "key": "total.gpueq", "value": "3", "lasts": "2d"})
    assert "team vision 3 GPU-equivalents until" in (page := admin.read("/admin/limits"))
    assert "team vision 0.00 30.00 0.00 30.00" in page

    member = ConsoleClient.of(shared.bob)
    admin.do("/admin/limits", {"scope": "default ", "key": "max_runtime", "value": "90m"})
    assert 'name="time" value="1h30m"' in member.get("/new/notebook").text
    admin.do("/admin/limits", {"scope": "default ", "key": "max_runtime", "value": "inherit"})
    estimate = member.send_form("/new/job/estimate", {"gpus": "2", "time": "2h"}).text
    assert all(words in estimate for words in ("At once", "Up to 6.00 credits", "team vision, with 30.00 left"))
    assert "too few" in member.send_form("/new/job/estimate", {"gpus": "2", "time": "20h"}).json()["message"]

    node = {"node": shared.json("nodes")[0]["name"], "pool": "local"}
    assert "(new driver)" in admin.do("/admin/nodes/drain", node | {"reason": "new driver"})
    admin.do("/admin/nodes/resume", node)
    assert shared.json("nodes")[0]["state"] == "up"
    assert "Applied compute big" in admin.do("/manifests", {"manifest": COMPUTE, "back": "/admin/pools"})
    for path in ("computes/big/delete", "projects/atlas/remove", "people/guest/remove"):
        admin.do(f"/admin/{path}")
    assert "cannot be removed while" in admin.send_form("/admin/teams/vision/remove").json()["message"]
    assert f"{shared.alice.name} user remove guest" in admin.read("/admin/audit")


def test_a_person_keeps_their_own_things_and_steers_their_runs(lab):
    me = ConsoleClient.of(lab)
    me.do("/account/keys", {"keys": KEY + "\r\n"})
    (key,) = lab.json("key", "list")
    me.do("/account/keys/remove", {"fingerprint": key["fingerprint"]})
    assert lab.json("key", "list") == []
    token = re.search(r"rota_\w{12}_\S+", me.do("/account/tokens", {"name": "laptop", "back": "/account"}))[0]
    assert lab.json("ls", env={"ROTA_TOKEN": token}) == []
    assert token not in me.read("/account")
    me.do(f"/account/tokens/{token[5:17]}/revoke")
    lab("ls", env={"ROTA_TOKEN": token}, status=5)
    me.do("/account/notifications", {"events": ["start", "fail"]})
    assert lab.json("notify")["events"] == ["start", "fail"]

    assert "hunter2" not in me.do("/account/secrets", {"name": "WORD", "value": "hunter2\r\n", "back": "/account"})
    script = '#SBATCH --job-name 100%_done\r\necho "$GREETING $WORD."\r\nsleep 1000'
    job = {"script": script, "variables": "GREETING=a=b", "secrets": "WORD", "time": "1h", "key": "once"}
    job["folder"] = str(lab.folder)
    assert ["Run 1000 is submitted" in me.do("/new/job", job) for _ in range(2)] == [True, True]
    assert until(lambda: me.get("/runs/1000/log").text.partition("a=b")[2]) == " hunter2.\n"
    me.do("/runs/1000/extend", {"time": "30m"})
    assert lab.show(1000)["time"] == 5400
    me.do("/runs/1000/requeue")
    until(lambda: lab.logs(1000).count("a=b") == 2)
    assert me.get("/runs/1000/log/whole").text == lab.logs(1000)

    waiting = lab.submit("--name", "100 more", "--after", 1000, "--", "true")
    assert "Held by its owner" in me.do(f"/runs/{waiting}/hold")
    assert "Waiting for run 1000" in me.do(f"/runs/{waiting}/release")

    def found(query):
        return re.findall(r'href="/runs/(\d+)"', me.get(f"/runs?{query}").text)

    searches = {"": ["1001", "1000"], "q=0%25_DONE": ["1000"], "q=1001": ["1001"], "q=%25": ["1000"], "show=ended": []}
    assert {query: found(query) for query in searches} == searches

    me.do("/volumes/create", {"name": "cache", "size": "32M", "team": "none"})
    assert "cache" in me.do("/volumes/resize", {"name": "cache", "size": "48M", "back": "/storage"})
    assert [each["size"] for each in lab.json("volume", "list")] == [48 << 20]
    assert "No volumes" in me.do("/volumes/cache/remove", {"back": "/storage"})

    me.do("/manifests", {"manifest": SERVICE})
    assert me.get("/services/site/open").headers["location"].startswith("http://site.localhost:")
    me.do("/services/scale", {"name": "site", "replicas": "0"})
    me.do("/services/site/restart")
    assert [(each["wanted"], each["revision"]) for each in lab.json("service", "list")] == [(0, 2)]
    assert "No services" in me.do("/services/site/delete", {"back": "/services"})

    me.do("/manifests", {"manifest": WORKFLOW})
    me.do("/workflows/flow/stop")
    lab("workflow", "wait", "flow", status=1)
    assert "Execution 2 has begun" in me.do("/workflows/flow/start", {"rerun": "yes"})
    assert "No workflows" in me.do("/workflows/flow/delete")


def test_an_array_costs_what_its_tasks_do_and_a_task_is_found_by_the_id_that_is_shown(lab):
    lab("pool", "set", "local", "price.gpu=3600")
    array = lab.submit("--gpus", 1, "--array", "0-1", "--time", "10m", "--", "sleep", "0.1")
    other = lab.submit("--gpus", 1, "--time", "10m", "--", "sleep", "0.1")
    lab("wait", array, other)
    me, tasks = ConsoleClient.of(lab), [lab.show(f"{array}_{index}") for index in range(2)]
    shown = re.search(r"Cost ([\d.]+) credits For all its tasks", me.read(f"/runs/{array}"))[1]
    assert 0 < float(shown) == pytest.approx(sum(task["cost"] for task in tasks), abs=0.006)
    assert re.findall(r'href="/runs/(\d+)"', me.get(f"/runs?q={array}_1").text) == [str(tasks[1]["id"])]
    assert "This server sends nothing" in me.read("/account")


def test_a_pool_with_many_slots_is_drawn_as_tiles_that_lead_to_its_nodes(lab):
    lab.configure(FOUR_GPUS.replace("count = 4", "count = 40"))
    lab.reach(lab.submit("--name", "<b>", "--gpus", 3, "--time", "2d", "--", "sleep", 1000), "running")
    me = ConsoleClient.of(lab)
    overview = me.get("/").text
    assert (overview.count('title="&lt;b&gt; on A100"'), overview.count('"chip free"')) == (3, 37)
    assert "GPU 2 A100 <b>" in me.read(re.search('href="(/pools/local/nodes/[^"]*)"', overview)[1])


def test_images_and_buckets_are_listed_and_a_bucket_is_removed(lab):
    image = Image(Scope("team", "vision"), "torch", "built", "", "ann", time.time() - 7200, 3 << 30)
    bucket = Bucket("results", Location.parse("s3://lab/results", None, None), "", users=("ann",), read_only=True)
    asyncio.run(past.save(lab.home, iter([image, bucket])))
    me = ConsoleClient.of(lab)
    assert "torch team vision 3G 2h ago , by ann" in me.read("/images")
    assert "results Read-only s3://lab/results ann" in me.read("/storage")
    assert "No buckets" in me.do("/buckets/results/remove", {"back": "/storage"})


def test_an_artifact_of_any_name_comes_as_a_download(lab):
    run = lab.submit("--", "sh", "-c", r"""echo '<script>' > "$ROTA_OUTPUTS/$(printf ' 5%%41 "é\377.html')" """)
    lab.finish(run)
    me = ConsoleClient.of(lab)
    answer = me.get(re.search(r'href="(/runs/1000/artifact[^"]*)"', me.get("/runs/1000").text)[1])
    assert (answer.text, answer.headers["content-type"]) == ("<script>\n", "application/octet-stream")
    assert answer.headers["content-disposition"] == "attachment; filename*=UTF-8''%205%2541%20%22%C3%A9%3F.html"


def test_a_long_log_opens_at_its_end_and_is_read_backwards_in_pieces(lab):
    run = lab.submit("--", "seq", 400_000)
    lab.finish(run)
    me, whole = ConsoleClient.of(lab), lab.logs(run).encode()
    last = me.get(f"/runs/{run}/log")
    start = int(last.headers["Rota-Start"])
    assert (last.content, last.headers["Rota-Ended"]) == (whole[start:], "true")
    assert len(last.content) < len(whole) / 10
    earlier = me.get(f"/runs/{run}/log?end={start}")
    assert earlier.content == whole[int(earlier.headers["Rota-Start"]) : start] != b""
    assert me.get(f"/runs/{run}/log?start={len(whole) - 7}").text == "400000\n"
    assert me.get(f"/runs/{run}/log?start=0").content == last.content  # too far behind to catch up


def test_no_form_or_address_fails_on_bad_input(lab):
    lab.submit("--hold", "--time", "1h", "--", "true")
    me = ConsoleClient.of(lab)
    pages = "".join(me.get(path).text for path in [*PAGES, "/runs/1000"])
    names = set(re.findall(r'name="([\w.]+)"', pages)) - {"form_key"}
    names |= {"before", "days", "by", "start", "end", "array", "sort", "user", "show", "path", "execution"}
    for value in ("", "-1", "9" * 5000, "<b>\0é\n", "local"):
        fields = dict.fromkeys(names, value)
        query = dict.fromkeys(names, value[:300])
        for method, path in (each for each in ROUTES if each[1] not in ("/sign-out", "/runs/1000/notebook")):
            answer = me.get(path, params=query) if method == "GET" else me.send_form(path, fields)
            assert answer.status_code < 500, (path, value[:20], answer.text)
    assert me.send_form("/new/job", {"script": "#" * (1 << 20)}).status_code == 413
    assert me.post("/new/job", content=b"\xff").status_code == 400
