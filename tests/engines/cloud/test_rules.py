"""What is granted, what a pool may be set to, and how errors are read. None of it needs SkyPilot."""

from dataclasses import replace

import pytest

from rota.engines.cloud.messages import ErrorKind
from rota.engines.cloud.providers import PROVIDERS
from rota.engines.cloud.settings import read_settings
from rota.engines.cloud.skypilot import mirror_of
from rota.engines.cloud.watchdog import boot_command
from rota.engines.cloud.worker.failures import failure_of
from rota.model.credits import CREDIT
from rota.model.errors import BadInput, Refused
from rota.model.gpus import GpuRequest
from rota.model.nodes import Market, Offer, Spill
from rota.model.pools import Pool
from rota.model.units import CORE, GIB
from rota.server.runs.submit.node_choice import grant_rented
from rota.server.runs.submit.parsing import Submission, read_submission


def offer(kind, cpus, memory, gpus, price, region="east", spot=False):
    return Offer(kind, region, cpus * CORE, memory * GIB, GpuRequest.parse(gpus), spot, int(price * CREDIT))


MARKET = Market(
    (
        offer("tiny", 1, 2, "0", 0.05),
        offer("small", 2, 8, "0", 0.1),
        offer("a10", 4, 16, "A10G:1", 0.4, spot=True),
        offer("large", 32, 128, "0", 0.9),
        offer("a10", 4, 16, "A10G:1", 1),
        offer("a10.big", 16, 64, "A10G:1", 2),
        offer("h100", 192, 2048, "H100:8", 50),
        offer("h100", 192, 2048, "H100:8", 60, "west"),
    ),
    machines=3,
)


def granted(market=MARKET, **options):
    return grant_rented(read_submission(Submission(command=["true"], **options)).request, "sky", market)[1]


@pytest.mark.parametrize(
    ("options", "kind", "rate"),
    [
        ({}, "small", 0.1),
        ({"memory": "1G"}, "tiny", 0.05),
        ({"cpus": "3"}, "large", 0.9),
        ({"gpus": "1"}, "a10", 1),
        ({"gpus": "a10g", "memory": "17G"}, "a10.big", 2),
        ({"gpus": "1", "preemptible": True}, "a10", 0.4),
        ({"gpus": "8xH100", "nodes": "2"}, "h100", 120),
        ({"slurm": {"options": [("ntasks", "4"), ("gpus-per-task", "4"), ("nodes", "2")]}}, "h100", 120),
        ({"slurm": {"options": [("gres", "gpu:1"), ("cpus-per-task", "8")]}}, "a10.big", 2),
    ],
)
def test_a_run_gets_all_of_the_cheapest_machine_and_holds_its_dearest_regions_price(options, kind, rate):
    shape = granted(**options).shape
    best = MARKET.candidates(shape)[0]
    assert (best.type, best.millicpus, best.memory) == (kind, shape.millicpus, shape.memory)
    assert MARKET.highest_rate(shape) == rate * CREDIT


@pytest.mark.parametrize(
    ("market", "options", "words"),
    [
        (MARKET, {"gpus": "H100:1"}, "exactly 1 H100 GPU.\nThose that it has come with 8"),
        (MARKET, {"gpus": "H100:8", "preemptible": True}, "no spot machine"),
        (MARKET, {"cpus": "33"}, "that many CPUs"),
        (MARKET, {"nodes": "4"}, "may have 3 at once"),
        (replace(MARKET, gangs=False), {"nodes": "2"}, "Leave out --nodes"),
        (replace(MARKET, buckets=False), {"buckets": ["data:/data"]}, "cannot mount buckets"),
    ],
)
def test_what_no_machine_could_do_is_refused(market, options, words):
    with pytest.raises(Refused, match=words):
        granted(market, **options)


def settings(**typed):
    pool = Pool("sky", engine="cloud")
    for key, text in ({"provider": "aws", "budget": "100"} | typed).items():
        pool = pool.with_setting(key.replace("_", "-"), text)
    return read_settings(pool)


def test_settings_are_read_as_people_type_them():
    read = settings(provider="AWS", regions="US-East-1, us-west-2,", types="G5.* p4d.24xlarge", ssh_from="10.1.2.3/16")
    assert (read.regions, read.ssh_from) == (("us-east-1", "us-west-2"), ("10.1.0.0/16",))
    assert [read.allows(kind) for kind in ("g5.xlarge", "p4d.24xlarge", "g5g.xlarge")] == [True, True, False]
    assert settings(provider="runpod", regions="ca").regions == ("CA",)
    assert Spill.parse(" aws : 1:30:00") == Spill("aws", 5400)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ({"budget": "none"}, "must have a budget"),
        ({"provider": "none"}, "name one of aws, gcp, azure, runpod"),
        ({"provider": "amazon"}, "'amazon' is not one of"),
        ({"price.gpu": "1"}, "no price of its own"),
        ({"region": "us-east-1"}, "region: no such key"),
        ({"regions": ""}, "regions: "),
        ({"machines": "0"}, "machines: "),
        ({"ssh_from": "0.0.0.0/0"}, "all of the internet"),
        ({"ssh_from": "300.1.1.1"}, "not a network"),
        ({"provider": "runpod", "ssh_from": "10.0.0.1"}, "no firewall"),
        ({"backstop": "0"}, "cannot be turned off"),
        ({"disk": "100"}, "needs a unit"),
        ({"machine_image": "a\nb: c"}, "machine-image: "),
    ],
)
def test_a_bad_setting_is_refused_by_name(typed, words):
    with pytest.raises(BadInput, match=words):
        settings(**typed)


@pytest.mark.parametrize("text", ["aws", "aws:", ":5m", "aws:30", "aws:soon"])
def test_a_spill_needs_a_pool_and_a_wait_with_its_unit(text):
    with pytest.raises(BadInput, match="--spill"):
        read_submission(Submission(command=["true"], spill=text))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_boot_command_can_stand_inside_any_quotes(provider):
    assert not set("'\"\\$`\n") & set(boot_command(settings(provider=provider)))


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("An error occurred (InsufficientInstanceCapacity) when calling RunInstances", ErrorKind.CAPACITY),
        ("ZONE_RESOURCE_POOL_EXHAUSTED: The zone does not have enough resources", ErrorKind.CAPACITY),
        ("(SkuNotAvailable) The requested size is currently not available", ErrorKind.CAPACITY),
        ("There are no longer any instances available with the requested specifications", ErrorKind.CAPACITY),
        ("run_instances: Timed out waiting for Azure instances to be running", ErrorKind.CAPACITY),
        ("An error occurred (VcpuLimitExceeded) when calling RunInstances", ErrorKind.QUOTA),
        ("QUOTA_EXCEEDED: Quota 'GPUS_ALL_REGIONS' exceeded", ErrorKind.QUOTA),
        ("Unable to locate credentials", ErrorKind.CREDENTIALS),
        ("Please run 'az login' to setup account", ErrorKind.CREDENTIALS),
        ("An error occurred (RequestLimitExceeded)", ErrorKind.OTHER),
    ],
)
def test_a_providers_error_is_found_beneath_skypilots_own(words, kind):
    wrapped = RuntimeError("Failed to launch instances. Max attempts exceeded.")
    wrapped.__cause__ = ValueError(words)
    failure = failure_of(wrapped)
    assert failure.trouble is kind
    assert words in failure.words


def test_skypilot_is_installed_from_wherever_pip_would_get_it():
    listed = ":env:.index-url='https://new.example/simple'\nglobal.index-url='https://old.example'\nglobal.cert='/ca'\n"
    assert mirror_of(listed) == {"UV_DEFAULT_INDEX": "https://new.example/simple", "SSL_CERT_FILE": "/ca"}
    assert mirror_of("global.extra-index-url='https://more.example'\n") == {}
