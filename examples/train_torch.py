"""Trains a small neural network to tell three spiral arms apart, with PyTorch, on GPUs if the run has any.

    rota run --gpus 1 -- python3 examples/train_torch.py
    rota run --gpus 2 -- torchrun examples/train_torch.py

torchrun needs no options: Rota tells it how many processes to start, and gives each run a port of its own.
A run that is requeued goes on from the checkpoint in its workspace.
"""

import argparse
import math
import os
from pathlib import Path

import torch
from torch import distributed, nn

ARMS, HIDDEN, BATCHES = 3, 64, 16
RANK, LOCAL_RANK = int(os.environ.get("RANK", "0")), int(os.environ.get("LOCAL_RANK", "0"))


def spirals(count: int, seed: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    arms, radii = torch.arange(count) % ARMS, 0.2 + 1.8 * torch.rand(count, generator=generator)
    angles = 2 * math.pi * arms / ARMS + 2.5 * radii + 0.25 * torch.randn(count, generator=generator)
    return torch.stack([radii * angles.cos(), radii * angles.sin()], dim=1).to(device), arms.to(device)


def checkpoint_path() -> Path | None:
    """Return a path named for the run's id, which survives a requeue. Other runs share the workspace."""
    workspace = os.environ.get("ROTA_WORKSPACE")
    return Path(workspace, f"train-{os.environ['ROTA_RUN_ID']}.pt") if workspace else None


def report(text: str) -> None:
    if RANK == 0:
        print(text)


def train(epochs: int, device: torch.device) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, ARMS)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    done, checkpoint = 0, checkpoint_path()
    if checkpoint and checkpoint.exists():
        done, weights, moments = torch.load(checkpoint, map_location=device)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        report(f"Resuming after epoch {done}.")
    replica = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    points, arms = spirals(1024, seed=1 + RANK, device=device)  # each process has its own share of the data

    for epoch in range(done + 1, epochs + 1):
        total = torch.zeros((), device=device)
        for batch in torch.randperm(len(points), device=device).chunk(BATCHES):
            loss = nn.functional.cross_entropy(replica(points[batch]), arms[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        if checkpoint and RANK == 0:
            # By renaming, so that being stopped halfway leaves the last checkpoint whole.
            torch.save([epoch, model.state_dict(), optimizer.state_dict()], checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)
        if epoch == 1 or epoch % 5 == 0:
            report(f"epoch {epoch:3}  loss {total.item() / BATCHES:.4f}")

    points, arms = spirals(1000, seed=0, device=device)
    with torch.no_grad():
        accuracy = (model(points).argmax(dim=1) == arms).float().mean().item()
    report(f"Accuracy on {len(points)} points that it has not seen: {accuracy:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    epochs, device = parser.parse_args().epochs, torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", LOCAL_RANK)
        torch.cuda.set_device(device)
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    report(f"Training on {device.type}, processes: {os.environ.get('WORLD_SIZE', 1)}.")
    train(epochs, device)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
