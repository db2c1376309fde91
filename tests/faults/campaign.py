"""One round: people work on a new server while faults strike it, until it has been killed often enough."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from tests.faults import observing
from tests.faults.accidents import Accidents
from tests.faults.deployment import Deployment
from tests.faults.evidence import Evidence
from tests.faults.faults import Faults
from tests.faults.workload import User, log_in_when_asked

_LONGEST_CALM = 10  # in kills of the server, so that a slow machine gets as much done between faults
_LONGEST_FAULT = 3
_LEAST_WORK = 25


def play_round(backends, database, seed, kills, tell):
    """`tell` is given the evidence so far, after each kill."""

    def chance(name):
        return random.Random(f"{seed} {database} {name}")

    with Deployment(backends, database).opened() as deployment:
        evidence = Evidence(database, deployment.people)
        faults, fate = Faults(deployment, evidence), chance("kills")
        users = [User(deployment, person, evidence, chance(at)).work for at, person in enumerate(deployment.people)]
        others = [*faults.besides_kills(), *Accidents(deployment, evidence).all()]
        strikers = [partial(_keep_striking, each, evidence, chance(each.__name__)) for each in others]
        with meanwhile(
            partial(_keep_up, deployment),
            partial(log_in_when_asked, deployment),
            partial(observing.watch, deployment, evidence),
        ):
            with meanwhile(*users, *strikers) as running:
                while not any(each.done() for each in running) and (  # one ends early only by an error
                    evidence.faults["server_killed"] < kills
                    or len(evidence.faults) <= len(others)
                    or _is_thin(deployment)
                ):
                    faults.kill_server(fate)
                    tell(evidence)
            observing.settle(deployment)
        observing.gather(deployment, evidence)
    return evidence


@contextmanager
def meanwhile(*works):
    """Each runs in a thread, and must return once the event that it is given is set."""
    over = threading.Event()
    with ThreadPoolExecutor(len(works)) as threads:
        running = [threads.submit(work, over) for work in works]
        try:
            yield running
        finally:
            over.set()
    for each in running:
        each.result()


def _is_thin(deployment):
    """On a slow machine, a few kills can be over before there is any work to check."""
    return (deployment.folder / "diary").read_text().count("end ") < _LEAST_WORK


def _keep_up(deployment, over):
    """As a service manager would."""
    while not over.wait(0.05):
        if not deployment.pid:
            deployment.start()


def _keep_striking(fault, evidence, chance, over):
    due = chance.randint(1, _LONGEST_CALM // 2)
    while not over.wait(chance.uniform(0, 0.5)):
        if evidence.faults["server_killed"] >= due:
            with fault(chance) as struck:
                time.sleep(chance.uniform(0.2, _LONGEST_FAULT) if struck else 0)
            if struck:
                evidence.faults[fault.__name__] += 1
                due = evidence.faults["server_killed"] + chance.randint(1, _LONGEST_CALM)
