"""Google Cloud, Azure and Runpod, as far as SkyPilot goes without them. Each process has an empty network."""

import asyncio
import json
import os
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest

from rota.engines.cloud.engine import order_for
from rota.engines.cloud.skypilot import SkyPilot
from rota.model.credits import CREDIT
from rota.model.nodes import Offer
from rota.model.runs import AttemptId
from tests.engines.cloud.test_rules import settings
from tests.support.clouds import ENVIRONMENT, SERVER, skypilot_python, write_catalog

pytestmark = pytest.mark.not_quick

OWNER = "0a1b2c3d"
TAGS = {"rota-owner": OWNER, "rota-attempt": "1000-1"}
PRICES = {"gcp": 30, "azure": 27, "runpod": 13}  # of eight A100s; at Google they are on top of their host


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """SkyPilot's Python."""
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_catalog(tmp_path / "skypilot")
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec unshare --net {skypilot_python()} "$@"\n')
    python.chmod(0o755)
    return python


def settings_of(provider, python):
    return settings(provider=provider, python=str(python), **{"ssh_from": SERVER} if provider != "runpod" else {})


async def order_of_a100s(worker, chosen):
    offers = await worker.call(list[Offer], "offers", regions=chosen.regions)
    (offer,) = (each for each in offers if each.gpus.count == 8 and not each.spot)
    return offer, order_for(AttemptId(1000, 1), offer, 1, chosen)


@pytest.mark.parametrize("provider", PRICES)
def test_a_request_passes_the_dry_run_at_the_price_that_was_offered(provider, offline, tmp_path):
    async def dry_run():
        worker = SkyPilot(tmp_path, tmp_path / "skypilot", chosen := settings_of(provider, offline), OWNER)
        offer, order = await order_of_a100s(worker, chosen)
        return offer, order, await worker.call(dict, "dry_run", order=order, region=offer.region)

    offer, order, planned = asyncio.run(dry_run())
    assert offer.price / CREDIT == planned["price"] == PRICES[provider]
    assert offer.type in json.dumps(machine := planned["machine"])
    if provider == "gcp":
        assert machine["labels"].items() >= TAGS.items()
        assert {"key": "startup-script", "value": f"#!/bin/sh\n{order.boot}\n"} in machine["metadata"]["items"]
    if provider == "azure":
        assert machine["tags"].items() >= planned["provider"]["tags"].items() == TAGS.items()
        assert order.boot.split()[1] in machine["azure_arm_parameters"]["cloudInitSetupCommands"]


@pytest.mark.slow
@pytest.mark.parametrize("provider", PRICES)
def test_what_a_launch_asks_of_the_provider(provider, offline, tmp_path):
    """stand_ins.py has the checks, since they need SkyPilot's Python."""
    worker = SkyPilot(tmp_path, tmp_path / "skypilot", chosen := settings_of(provider, offline), OWNER)
    offer, order = asyncio.run(order_of_a100s(worker, chosen))
    program = [
        offline,
        "-I",
        Path(__file__).with_name("stand_ins.py"),
        provider,
        offer.region,
        json.dumps(asdict(order)),
    ]
    environment = os.environ | {"HOME": str(tmp_path / "skypilot"), "SKYPILOT_USER_ID": OWNER}
    ran = subprocess.run(program, env=environment, capture_output=True, text=True, cwd=tmp_path, timeout=150)
    assert ran.returncode == 0, ran.stderr[-4000:]
