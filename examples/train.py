"""Trains a small neural network to tell three spiral arms apart, with only the standard library.

    rota run -- python3 examples/train.py

It saves a checkpoint in the run's workspace after each epoch, so a run that is requeued goes on from there.
"""

import argparse
import json
import math
import os
import random
from operator import mul
from pathlib import Path

ARMS, HIDDEN, RATE = 3, 24, 0.02

Example = tuple[list[float], int]
Layer = list[list[float]]  # a row of weights for each unit; the last in a row is its bias


def spirals(count: int, rng: random.Random) -> list[Example]:
    examples = []
    for index in range(count):
        arm, radius = index % ARMS, rng.uniform(0.2, 2)
        angle = 2 * math.pi * arm / ARMS + 2.5 * radius + rng.gauss(0, 0.25)
        examples.append(([radius * math.cos(angle), radius * math.sin(angle), 1.0], arm))
    return examples


def new_layer(inputs: int, units: int, rng: random.Random) -> Layer:
    return [[rng.gauss(0, inputs**-0.5) for _ in range(inputs + 1)] for _ in range(units)]


def forward(model: list[Layer], point: list[float]) -> tuple[list[float], list[float]]:
    """Return the hidden layer's activations, and each arm's probability."""
    hidden = [*(math.tanh(sum(map(mul, row, point))) for row in model[0]), 1.0]
    scores = [math.exp(sum(map(mul, row, hidden))) for row in model[1]]
    return hidden, [score / sum(scores) for score in scores]


def learn(model: list[Layer], point: list[float], arm: int) -> float:
    """Take one step of gradient descent on the cross-entropy, and return the loss before it."""
    hidden, chances = forward(model, point)
    errors = [chance - (index == arm) for index, chance in enumerate(chances)]
    columns = list(zip(*model[1], strict=True))
    hidden_errors = [(1 - hidden[unit] ** 2) * sum(map(mul, columns[unit], errors)) for unit in range(HIDDEN)]
    for layer, inputs, slopes in ((model[0], point, hidden_errors), (model[1], hidden, errors)):
        for row, slope in zip(layer, slopes, strict=True):
            row[:] = [weight - RATE * slope * value for weight, value in zip(row, inputs, strict=True)]
    return -math.log(chances[arm])


def accuracy(model: list[Layer], examples: list[Example]) -> float:
    chances = ((forward(model, point)[1], arm) for point, arm in examples)
    return sum(each[arm] == max(each) for each, arm in chances) / len(examples)


def checkpoint_path() -> Path | None:
    """Return a path named for the run's id, which survives a requeue. Other runs share the workspace."""
    workspace = os.environ.get("ROTA_WORKSPACE")
    return Path(workspace, f"train-{os.environ['ROTA_RUN_ID']}.json") if workspace else None


def save(path: Path, epoch: int, model: list[Layer]) -> None:
    """Save by renaming, so that being stopped halfway leaves the last checkpoint whole."""
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps([epoch, model]))
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=60)
    epochs, rng, checkpoint = parser.parse_args().epochs, random.Random(0), checkpoint_path()
    training, held_out = spirals(450, rng), spirals(300, rng)
    done, model = 0, [new_layer(2, HIDDEN, rng), new_layer(HIDDEN, ARMS, rng)]
    if checkpoint and checkpoint.exists():
        done, model = json.loads(checkpoint.read_text())
        print(f"Resuming after epoch {done}.")

    for epoch in range(done + 1, epochs + 1):
        shuffled = random.Random(epoch).sample(training, len(training))
        loss = sum(learn(model, point, arm) for point, arm in shuffled) / len(training)
        if checkpoint:
            save(checkpoint, epoch, model)
        if epoch == 1 or epoch % 5 == 0:
            print(f"epoch {epoch:3}  loss {loss:.4f}")
    print(f"Accuracy on {len(held_out)} points that it has not seen: {accuracy(model, held_out):.1%}")


if __name__ == "__main__":
    main()
