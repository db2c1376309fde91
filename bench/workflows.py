"""What a workflow costs for each step of a chain that does nothing. Prints a Markdown table.

    python3 bench/workflows.py

It measures the Rota that is installed beside this Python, and exits with 1 if the target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from commands import BASELINE, hardware, installed_server

MOST_MILLISECONDS = 50


def chain(steps: int) -> str:
    dag = [{"name": f"s{n}", "dependencies": [f"s{n - 1}"] if n else [], "spec": {"run": ":"}} for n in range(steps)]
    return json.dumps({"name": "chain", "version": "v1", "type": "workflow", "workflow": {"dag": dag}})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--venv", type=Path, default=Path(sys.prefix), help="measure the Rota that is installed here")
    args = parser.parse_args()
    with installed_server(args.venv) as server, tempfile.NamedTemporaryFile("w") as file:
        print(chain(args.steps), file=file, flush=True)
        server.run("rota", "apply", "-f", file.name)
        server.run("rota", "workflow", "wait", "chain")
        whole = [server.timed("rota", "workflow", "start", "chain", "--wait") for _ in range(args.rounds)]
        baseline = statistics.median(server.timed("python", "-c", "pass") for _ in range(15))
    step = statistics.median(whole) / args.steps
    print(f"| | Time | Against {BASELINE} | Target |\n|---|---|---|---|")
    figures = f"{step * 1000:.1f} ms | {step / baseline:.1f}x | {MOST_MILLISECONDS} ms"
    print(f"| A step of {args.steps} in a chain | {figures} |")
    print(f"\nThe median of {args.rounds} executions, from the command's start to its exit, on {hardware()}.")
    return int(step * 1000 >= MOST_MILLISECONDS)


if __name__ == "__main__":
    sys.exit(main())
