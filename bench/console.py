"""How quick the console's pages are on a busy server, and what open ones cost jobs. Prints a Markdown table.

    .venv/bin/python bench/console.py

It exits with 1 if a page takes over 200 ms, or if open pages slow a job's start by more than a quarter.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import Process
from pathlib import Path

import httpx2
import psutil
from commands import Server, hardware
from history import make_history

import rota

MOST_SECONDS, MOST_SLOWDOWN = 0.2, 1.25
HOLDERS, WAITING, OPEN_PAGES, REFRESH, VISITS = 40, 500, 100, 3, 5
CONFIG = '[local]\ncpus = 4000\nmemory = "8T"\nsimulated_gpus = [{ model = "A100", count = 1000 }]\n'
BASELINE = "/sign-in"
WRITER = """
import os, rota
for step in range(5000):
    rota.report(step=step, loss=1 / (1 + step))
for folder in (os.environ["ROTA_OUTPUTS"], os.environ["ROTA_WORKSPACE"]):
    for number in range(1000):
        open(f"{folder}/{number}", "w").close()
"""
MANIFESTS = {
    "service.yaml": "{name: chat, version: v1, type: service, service: {run: sleep 1d, replicas: 0}}",
    "workflow.yaml": "{name: nightly, version: v1, type: workflow, workflow: {dag: [{name: a, spec: {run: 'true'}}]}}",
}


@contextmanager
def busy_server(runs: int) -> Iterator[tuple[Server, dict[str, int]]]:
    """Set up a busy server. Yield it, and the ids of the runs whose pages are timed."""
    with tempfile.TemporaryDirectory(prefix="rota-bench-") as folder, rota.Client(home=folder) as client:
        home, server = Path(folder), Server(Path(sys.prefix), Path(folder))
        (home / "config.toml").write_text(CONFIG)
        make_history(home, runs)
        try:
            talker = client.submit(["sh", "-c", "yes 'step 1000 loss 0.1234' | head -c 1000000000"])
            writer = client.submit([sys.executable, "-c", WRITER])
            array = client.submit(["sh", "-c", "exit $((ROTA_ARRAY_INDEX % 2))"], array="1-100")
            for name, text in MANIFESTS.items():
                (home / name).write_text(text)
                server.run("rota", "apply", "-f", name)
            holders = client.submit_many(
                {"command": ["sleep", "1d"], "gpus": 25, "time": f"{1 + n}h"} for n in range(HOLDERS)
            )
            client.submit_many({"command": ["true"], "gpus": 1 + n % 8, "time": "2h"} for n in range(WAITING))
            for run in (talker, writer, array):
                client.wait(run)
            yield server, {"talker": talker.id, "writer": writer.id, "array": array.id, "holder": holders[0].id}
        finally:
            server.run("rota", "cancel", "--all")
            for run in client.runs():
                client.wait(run)
            server.run("rota", "server", "stop")


def sign_in(server: Server) -> httpx2.Client:
    link = server.run("rota", "console", "--no-browser").strip()
    origin = link.partition("/sign-in")[0]
    browser = httpx2.Client(base_url=origin, headers={"Origin": origin}, trust_env=False, timeout=120)
    browser.post("/sign-in", data={"link": link})
    return browser


def timed(browser: httpx2.Client, path: str) -> float:
    before = time.perf_counter()
    browser.get(path).raise_for_status()
    return time.perf_counter() - before


def cpu_seconds(process: psutil.Process) -> float:
    """Return the CPU time of a process and of its children that have ended. A loaded machine hardly changes it."""
    used = process.cpu_times()
    return used.user + used.system + used.children_user + used.children_system


def keep_open(url: str, cookies: dict[str, str], paths: list[str]) -> None:
    """Poll as an open page's script does. Real browsers are on other machines, so this takes only spare CPU time."""

    async def page(client: httpx2.AsyncClient, number: int) -> None:
        await asyncio.sleep(REFRESH * number / OPEN_PAGES)
        while True:
            (await client.get(paths[number % len(paths)], headers={"Rota-Script": "refresh"})).raise_for_status()
            await asyncio.sleep(REFRESH)

    async def pages() -> None:
        async with httpx2.AsyncClient(base_url=url, cookies=cookies, trust_env=False, timeout=None) as client:
            await asyncio.gather(*(page(client, number) for number in range(OPEN_PAGES)))

    os.nice(19)
    asyncio.run(pages())


def start_times(server: Server, browser: httpx2.Client, paths: list[str], rounds: int) -> tuple[float, float]:
    """Time jobs' starts with every page open, and before and after that with none."""
    alone = [server.time_to_start() for _ in range(rounds // 2)]
    pages = Process(target=keep_open, args=(str(browser.base_url), dict(browser.cookies), paths))
    pages.start()
    try:
        time.sleep(REFRESH)
        watched = [server.time_to_start() for _ in range(rounds)]
        if not pages.is_alive():
            sys.exit("An open page failed.")
    finally:
        pages.kill()
    browser.get("/", headers={"Rota-Script": "refresh"})  # it waits for its turn, behind those that were left
    alone += [server.time_to_start() for _ in range(rounds // 2)]
    return statistics.median(alone), statistics.median(watched)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    with busy_server(args.runs) as (server, ids):
        browser, run, writer = sign_in(server), f"/runs/{ids['holder']}", f"/runs/{ids['writer']}"
        pages = {
            "Sign-in, which reads nothing": BASELINE,
            "Overview": "/",
            "Runs": "/runs",
            "Runs, the oldest": "/runs?before=1100",
            "Runs, a search that finds nothing": "/runs?q=nothing",
            "A running run": run,
            "The end of a 1 GB log": f"/runs/{ids['talker']}/log",
            "A run with 5,000 points": writer,
            "An array's failed tasks": f"/runs/{ids['array']}?show=failed",
            "Edit and run again": f"/new/job?like={ids['writer']}",
            "1,000 outputs": f"{writer}/outputs",
            "A workspace with 1,000 files": "/files/workspace",
            "A workflow": "/workflows/nightly",
            "A manifest": "/manifests/service/chat",
            "Limits and credits": "/usage",
            "Limits and credits, for a year": "/usage?days=364",
            **{path: path for path in ("/new/job", "/workflows", "/services", "/storage", "/images", "/account")},
            **{f"/admin/{name}": f"/admin/{name}" for name in ("people", "limits", "pools", "scheduling", "audit")},
        }
        firsts = {name: timed(browser, path) for name, path in pages.items()}
        medians, cpu, process = {}, {}, psutil.Process(int(server.processes()[0].name))
        for name, path in pages.items():
            before = cpu_seconds(process)
            medians[name] = statistics.median(timed(browser, path) for _ in range(VISITS))
            cpu[name] = (cpu_seconds(process) - before) / VISITS
        alone, watched = start_times(server, browser, ["/", "/", "/runs", run], args.rounds)
    print("| Page | First visit | Later visits | Times the sign-in page | Server's CPU |\n|---|---|---|---|---|")
    for name, seconds in medians.items():
        ratio = seconds / next(iter(medians.values()))
        first, later, used = (f"{each * 1000:.0f} ms" for each in (firsts[name], seconds, cpu[name]))
        print(f"| {name} | {first} | {later} | {ratio:.0f}x | {used} |")
    print(
        f"\nWith {args.runs:,} past runs, {WAITING} waiting, and 1,000 slots held by {HOLDERS} jobs, on {hardware()}. "
        f"A job starts in {alone * 1000:.0f} ms, and with {OPEN_PAGES} pages open in {watched / alone:.2f} times that."
    )
    return int(max(medians.values()) > MOST_SECONDS or watched > MOST_SLOWDOWN * alone)


if __name__ == "__main__":
    sys.exit(main())
