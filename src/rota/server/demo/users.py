"""Submits the demo's jobs. Each of its users is an ordinary client with a token."""

import shlex
import sys
from base64 import b64encode
from contextlib import suppress
from itertools import cycle
from pathlib import Path

from rota.client.sdk import Client
from rota.client.transport import Transport
from rota.model.errors import NotAllowed, Refused
from rota.server.demo.lab import ADMIN, TEAM_OF

_WORK = [sys.executable, "-I", str(Path(__file__).with_name("work.py"))]
_HOUR = 3600

# Who, what, on which GPUs, for how many hours, and how busy it keeps them. The last three must wait.
_LONG_JOBS = (
    ("chen", "pretrain-7b", "H100:2", 6, 96),
    (ADMIN, "segment-anything", "H100:1", 2, 88),
    ("dara", "translate-eval", "H100:1", 1, 71),
    ("bruno", "scratch-session", "A100:1", 8, 0),
    ("emeka", "grasp-policy", "A100:1", 3, 62),
    ("dara", "distil-small", "H100:2", 4, 90),
    (ADMIN, "depth-finetune", "H100:1", 3, 85),
    ("chen", "pretrain-13b", "H100:4", 5, 97),
)
_SWEEP = """
name: tune-rate
minutes_requested: 10
resources: {{accelerators: "2g.20gb:1"}}
run: {work} 6 75
sweeps:
  sweep_config:
    rate: [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]
  sweep_metric: loss
"""
_MANIFESTS = """
name: nightly-model
version: v1
type: workflow
workflow:
  dag:
    - {{name: fetch, spec: {{time: 30m, run: {work} 2 50}}}}
    - {{name: clean, dependencies: [fetch], spec: {{time: 30m, run: {work} 3 50}}}}
    - {{name: augment, dependencies: [fetch], spec: {{time: 30m, run: {work} 5 50}}}}
    - {{name: train, dependencies: [clean, augment], spec: {{time: 30m, run: {work} 900 50}}}}
    - {{name: evaluate, dependencies: [train], spec: {{time: 30m, run: {work} 10 50}}}}
    - {{name: export, dependencies: [train], spec: {{time: 30m, run: {work} 5 50}}}}
---
name: model-card
version: v1
type: service
service:
  resources:
    requests: {{cpu: 250m, memory: 256Mi}}
  run: |
    mkdir -p "$ROTA_HOME/card" && cd "$ROTA_HOME/card" && echo '<h1>A service of the demo</h1>' > index.html
    exec {python} -m http.server "$PORT" --bind 127.0.0.1
"""


class DemoUsers:
    def __init__(self, home: Path, admin: Transport) -> None:
        self._home, self._admin = home, admin
        tokens = {name: admin.post("/tokens", {"user": name, "name": "demo"})["token"] for name in TEAM_OF}
        self._clients = {name: Client(home=home, token=token) for name, token in tokens.items()}
        self._turns = cycle(("bruno", "emeka", "dara"))
        self._short: int | None = None

    def begin(self) -> None:
        (self._home / "readings").mkdir()
        for who, name, gpus, hours, busy in _LONG_JOBS:
            self._submit(who, name, gpus, hours * _HOUR, busy)
        (sweep := self._home / "sweep.yaml").write_text(_SWEEP.format(work=shlex.join(_WORK)))
        self._clients[ADMIN].submit(script=sweep, folder=self._home)
        text = _MANIFESTS.format(work=shlex.join(_WORK), python=shlex.quote(sys.executable))
        self._admin.post("/resources/apply", [{"name": "demo.yaml", "content": b64encode(text.encode()).decode()}])
        self._admin.call("PUT", "/secrets/HF_TOKEN", {"value": "made up"}, {}, repeatable=True)
        self.top_up()

    def top_up(self) -> None:
        """Keep one short job going, so that there is something to see start and end."""
        if self._short is None or self._admin.get(f"/runs/{self._short}")["ended_at"]:
            with suppress(Refused, NotAllowed):  # whoever is trying the demo may have changed the rules
                self._short = self._submit(next(self._turns), "quick-test", "3g.40gb:1", 90, 55)

    def _submit(self, who: str, name: str, gpus: str, seconds: int, busy: int) -> int:
        command = [*_WORK, str(seconds * 0.8), str(busy)]
        return self._clients[who].submit(command, name=name, gpus=gpus, time=f"{seconds}s", folder=self._home).id
