"""GPU slots, and requests for them."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from rota.model.errors import BadInput, quoted
from rota.model.words import counted

ANY_MIG = "mig"
SHARED = "shared"  # the profile of a replica of a time-sliced card, and the end of that of a time-sliced MIG instance
NVIDIA_GPU = "nvidia.com/gpu"  # Kubernetes' name for a card
MAX_GPUS = 100_000
MIG_PROFILE = re.compile(r"(?:([1-9])c\.)?([1-9])g\.[0-9]{1,4}gb(?:[+.-][a-z.]{1,12})?")

_SLICES = {"a30": 4, "rtx pro 6000": 4, "rtx pro 5000": 2, "rtx pro 4500": 2}  # other cards have seven


@dataclass(frozen=True, slots=True)
class SlotKind:
    """A model of card, or a MIG profile on one. Slots of one kind are interchangeable."""

    model: str
    profile: str | None = None
    gpueq: Fraction = Fraction(1)

    @classmethod
    def mig(cls, model: str, profile: str, card_slices: int | None = None) -> "SlotKind":
        match = MIG_PROFILE.fullmatch(profile.lower())
        if not match:
            raise BadInput(f"{quoted(profile)} is not a MIG profile. Write it like 3g.40gb.")
        if card_slices is None:
            card_slices = next((slices for card, slices in _SLICES.items() if _matches_model(card, model)), 7)
        # 1c.3g.71gb is one of the three compute slices of a 3g instance.
        return cls(model, match[0], Fraction(int(match[1] or match[2]), card_slices))

    def replica(self, replicas: int) -> "SlotKind":
        """Return the kind of one of the replicas into which Kubernetes divides a device that pods share."""
        return SlotKind(self.model, f"{self.profile}.{SHARED}" if self.profile else SHARED, self.gpueq / replicas)

    @property
    def shared(self) -> bool:
        return bool(self.profile and self.profile.endswith(SHARED))

    def __str__(self) -> str:
        return f"{self.model} {self.profile}" if self.profile else self.model


@dataclass(frozen=True, slots=True)
class Slot:
    """A whole GPU or one MIG instance."""

    uuid: str
    kind: SlotKind
    index: int  # the card's place in PCI order
    simulated: bool = False
    trouble: str | None = None  # why no new run may have it


@dataclass(frozen=True, slots=True)
class GpuRequest:
    """A number of GPUs, and optionally their model. With no model, any whole cards will do.

    A model is part of a card's name, a MIG profile, `mig` or `shared`. An accelerator that is not NVIDIA's has its
    resource's name as its model, as in google.com/tpu.
    """

    count: int = 0
    model: str | None = None

    @classmethod
    def parse(cls, text: str) -> "GpuRequest":
        count, model = r"(?P<count>[0-9]{1,9})", r"(?P<model>[a-z0-9][a-z0-9 ._+-]{0,63}?)"
        for form in (count, f"{model} *: *{count}", f"{count} *[x*] *{model}", model):
            if match := re.fullmatch(form, text.strip(), re.IGNORECASE | re.ASCII):
                number = int(match.groupdict().get("count", 1))
                if number <= MAX_GPUS and not re.fullmatch(r"[0-9]*\.[0-9]*", match.groupdict().get("model") or ""):
                    return cls(number, match.groupdict().get("model") if number else None)
                break
        raise BadInput(f"{quoted(text)} is not a GPU request. Write it like 2, A100:2, 2xA100 or 3g.40gb:1.")

    def accepts(self, kind: SlotKind) -> bool:
        if self.model is None:
            return kind.profile is None and "/" not in kind.model
        if kind.shared:  # only one, since a second replica may be of the same device
            return self.count <= 1 and self.model.lower().removeprefix(f"{NVIDIA_GPU}.") == kind.profile
        if kind.profile:
            card = self.model.lower().removesuffix(kind.profile)  # Slurm's types are like a100_3g.40gb
            return card == ANY_MIG or (card != self.model.lower() and _matches_model(card, kind.model))
        return _matches_model(self.model, kind.model)

    @property
    def resource(self) -> str:
        """Kubernetes' name for this kind of accelerator. MIG instances and replicas count as NVIDIA's GPUs."""
        model = self.model or ""
        return model if "/" in model and not model.startswith(NVIDIA_GPU) else NVIDIA_GPU

    def __str__(self) -> str:
        return counted(self.count, f"{self.model} GPU" if self.model else "GPU")


@lru_cache(maxsize=1024)
def _matches_model(wanted: str, model: str) -> bool:
    """Return whether `wanted` is made of whole words of `model`, in order, however they are spaced.

    So `a100-80gb` matches "NVIDIA A100-SXM4-80GB" and `rtx4090` matches "GeForce RTX 4090", but `A10` matches neither
    an A100 nor an A10G.
    """
    rests = {re.sub(r"[^a-z0-9]", "", wanted.lower())}
    for word in re.findall(r"[a-z0-9]+", model.lower()):
        rests |= {rest.removeprefix(word) for rest in rests}
    return "" in rests
