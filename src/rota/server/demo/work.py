"""The demo's job: `work.py SECONDS BUSY`. It slowly fits a classifier, and says how busy its GPUs would be."""

import json
import math
import os
import random
import sys
import time
from pathlib import Path

_FEATURES, _BATCH, _PAUSE = 24, 32, 0.5
_CARD = 81920  # MiB


def train_once(weights: list[float], truth: list[float], rate: float) -> tuple[float, float]:
    """Do one step of logistic regression on a new batch. Return the loss and the accuracy."""
    loss = right = 0.0
    for _ in range(_BATCH):
        point = [random.gauss(0, 1) for _ in truth]
        label = sum(each * x for each, x in zip(truth, point, strict=True)) > 0
        belief = (1 + math.tanh(sum(each * x for each, x in zip(weights, point, strict=True)) / 2)) / 2
        loss -= math.log(max(belief if label else 1 - belief, 1e-9))
        right += (belief > 0.5) == label
        weights[:] = (each + rate * (label - belief) * x for each, x in zip(weights, point, strict=True))
    return loss / _BATCH, right / _BATCH


def pretend_to_use_gpus(busy: int, filled: float) -> None:
    folder = Path(os.environ["ROTA_HOME"], "readings")
    for uuid in filter(None, os.environ.get("ROTA_SLOTS", "").split(",")):
        total = _CARD // 4 if uuid.startswith("MIG") else _CARD
        (folder / f"{uuid}.new").write_text(
            f"{busy and min(busy + random.randint(-7, 7), 100)} {total * filled:.0f} {total}"
        )
        (folder / f"{uuid}.new").replace(folder / uuid)


def main(seconds: float, busy: int, rate: float) -> None:
    truth, weights = [random.gauss(0, 1) for _ in range(_FEATURES)], [0.0] * _FEATURES
    steps, filled = round(seconds / _PAUSE), random.uniform(0.45, 0.92)
    print(f"Fitting {_FEATURES} weights for {steps} steps, at a rate of {rate}." if busy else "Loaded.", flush=True)
    for step in range(1, steps + 1):
        pretend_to_use_gpus(busy, filled)
        if busy:
            loss, accuracy = train_once(weights, truth, rate)
            print(f"step {step:>5}/{steps}   loss {loss:.4f}   accuracy {accuracy:.1%}", flush=True)
            with open(os.environ["ROTA_METRICS"], "a") as file:
                report = {"loss": loss, "accuracy": accuracy, "step": step, "progress": 100 * step / steps}
                print(json.dumps(report), file=file)
            if outputs := os.environ.get("ROTA_OUTPUTS"):
                Path(outputs, "weights.json").write_text(json.dumps(weights))
        time.sleep(_PAUSE)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), float(os.environ.get("ROTA_PARAM_RATE", 0.01)))
