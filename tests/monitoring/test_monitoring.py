"""/metrics and /healthz."""

import os
import subprocess

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

PROMTOOL = os.environ.get("ROTA_TEST_PROMTOOL")


def get(url, token=None):
    return httpx2.get(url, headers={"Authorization": f"Bearer {token}"} if token else {}, trust_env=False, timeout=60)


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}


@pytest.mark.skipif(not PROMTOOL, reason="needs promtool in ROTA_TEST_PROMTOOL")
def test_metrics_pass_promtool_and_name_nobody_without_a_token(shared):
    bob, url, name = shared.bob, f"{shared.url}/metrics", 'secret "plan" \\'
    shared("credits", "grant", "--user", bob.name, "5")
    bob("run", "--", "false", status=1)
    run = bob.submit("--name", name, "--gpus", "3", *bob.gate().command())
    bob.submit("--gpus", "2", "--", "true")
    bob.reach(run, "running")

    public, named, whole = (get(url, token).text for token in (None, bob.token(), shared.alice.token()))
    for text in (public, whole):
        subprocess.run([PROMTOOL, "check", "metrics"], input=text, text=True, check=True)
    assert bob.name not in public
    assert "secret" not in public
    expected = {
        ("rota_runs", "job", "local", "running"): 1,
        ("rota_runs", "job", "local", "pending"): 1,
        ("rota_runs_ended_total", "failed", "local"): 1,
        ("rota_runs_started_total", "local"): 2,
        ("rota_slots", "A100", "held", "local"): 3,
        ("rota_slots", "A100", "free", "local"): 1,
        ("rota_cpus", "all", "local"): 8,
    }
    assert {key: samples(public).get(key) for key in expected} == expected
    assert samples(named)["rota_run_gpueq", *sorted(["", str(run), name, bob.name, "local"])] == 3
    assert "rota_credits" not in named
    assert samples(whole)["rota_credits_available", bob.name, "user"] == 5
    assert get(url, "rota_wrong").status_code == 401


def test_a_personal_server_tells_strangers_only_that_it_is_well(lab):
    url = lab.json("server", "start")["url"]
    assert get(f"{url}/healthz").json() == {"status": "ok"}
    assert get(f"{url}/metrics").status_code == 401
    assert "rota_pool_up" in get(f"{url}/metrics", lab.json("token", "create")["token"]).text
