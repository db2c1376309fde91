"""The value of `--gres`. GPUs are the only generic resource."""

from __future__ import annotations

from rota.model.errors import BadInput, quoted


def gpus_in(text: str) -> str:
    """`gpu`, `gpu:2`, `gpu:a100`, `gpu:a100:2` or `none`, as `--gpus-per-node` would say it."""
    words = text.strip().split(":")
    name, *gpus = words[1:] if words[0] == "gres" and words[1:] else words
    if name.lower() == "none" and not gpus:
        return "0"
    if name.lower() not in ("gpu", "gres/gpu") or "," in text:
        raise BadInput(f"{quoted(text)} is not one kind of GPU, the only generic resource here. Write it like gpu:2.")
    return ":".join(gpus) or "1"
