"""One round: people work on a new server while faults strike it, until it has been killed often enough."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from tests.faults import observing
from tests.faults.accidents import Accidents
from tests.faults.evidence import Evidence
from tests.faults.faults import Faults
from tests.faults.site import Site
from tests.faults.workload import User, log_in_when_asked

_LONGEST_CALM = 10  # in kills of the server, so that a slow machine gets as much done between faults
_LONGEST_FAULT = 3
_LEAST_WORK = 25


def play_round(beds, database, seed, kills, tell):
    """`tell` is given the evidence so far, after each kill."""

    def chance(name):
        return random.Random(f"{seed} {database} {name}")

    with Site(beds, database).opened() as site:
        evidence = Evidence(database, site.people)
        faults, fate = Faults(site, evidence), chance("kills")
        users = [User(site, person, evidence, chance(at)).work for at, person in enumerate(site.people)]
        others = [*faults.besides_kills(), *Accidents(site, evidence).all()]
        strikers = [partial(_keep_striking, each, evidence, chance(each.__name__)) for each in others]
        with _meanwhile(
            partial(_keep_up, site), partial(log_in_when_asked, site), partial(observing.watch, site, evidence)
        ):
            with _meanwhile(*users, *strikers):
                while evidence.faults["server_killed"] < kills or len(evidence.faults) <= len(others) or _is_thin(site):
                    faults.kill_server(fate)
                    tell(evidence)
            observing.settle(site)
        observing.gather(site, evidence)
    return evidence


@contextmanager
def _meanwhile(*works):
    """Each runs in a thread, and must return once the event that it is given is set."""
    over = threading.Event()
    with ThreadPoolExecutor(len(works)) as threads:
        running = [threads.submit(work, over) for work in works]
        try:
            yield
        finally:
            over.set()
    for each in running:
        each.result()


def _is_thin(site):
    """On a slow machine, a few kills can be over before there is any work to check."""
    return (site.folder / "diary").read_text().count("end ") < _LEAST_WORK


def _keep_up(site, over):
    """As a service manager would."""
    while not over.wait(0.05):
        if not site.pid:
            site.start()


def _keep_striking(fault, evidence, chance, over):
    due = chance.randint(1, _LONGEST_CALM // 2)
    while not over.wait(chance.uniform(0, 0.5)):
        if evidence.faults["server_killed"] >= due:
            with fault(chance) as struck:
                time.sleep(chance.uniform(0.2, _LONGEST_FAULT) if struck else 0)
            if struck:
                evidence.faults[fault.__name__] += 1
                due = evidence.faults["server_killed"] + chance.randint(1, _LONGEST_CALM)
