"""Workflows and tasks, as people write them."""

import json

NIGHTLY = """\
name: nightly
version: v1
type: workflow
workflow:
  schedule:
    cron: "30 2 * * *"
    timezone: Europe/Berlin
    concurrencyPolicy: Forbid
  dag:
    - name: extract
      spec:
        compute: runnable-default
        stack: container
        resources:
          requests: {cpu: 500m, memory: 256Mi}
          limits: {memory: 1.5Gi}
        envs: {DAY: 07, EMPTY: }
        stackSpec:
          image: python:3.12
          command: [sh, -c]
          arguments: [" date > /workspace/day "]
    - name: train
      dependencies: [extract]
      retry: {count: 2, strategy: OnFailure}
      spec:
        resources:
          requests: {gpu: 1}
        time: 90m
        secrets: HF_TOKEN
        buckets: [results:/results]
        run: cat "$ROTA_WORKSPACE/day"
"""

TUNE = """\
name: tune
minutes_requested: 30
resources:
  compute_provider: local
  cpus: 2
  memory: 4
  accelerators: A100:1
envs:
  KEY: "Bearer {{secret.HF_TOKEN}}"
setup: pip install -r requirements.txt
run: python train.py
parameters:
  epochs: 3
  rate: 2e-5
  release: {type: string, default: 1.10}
sweeps:
  sweep_config:
    rate: [1e-5, "3e-5"]
    batch: [16, 32]
  sweep_metric: eval/loss
  lower_is_better: true
"""

AS_SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "quoted": lambda text: (
        text.replace(": 2\n", ': "2"\n').replace(": 2,", ": '2',").replace(": 30\n", ': "30"\n').encode()
    ),
    "spaces": lambda text: f"---\n{text}\n\n".replace("\n", "  \n").encode(),
}


def step(name, run, after=(), retries=0, **spec):
    return {"name": name, "dependencies": list(after), "retry": {"count": retries}, "spec": {"run": run, **spec}}


def workflow(*steps, name="flow", **body):
    return json.dumps({"name": name, "version": "v1", "type": "workflow", "workflow": {"dag": steps, **body}}, indent=1)


def states(execution):
    return {each["name"]: each["state"] for each in execution["steps"]}


def runs(execution):
    return {each["name"]: each["run"] for each in execution["steps"]}
