from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.model.arrays import Array, Indices
from rota.model.errors import BadInput
from rota.model.gpus import GpuRequest, SlotKind
from rota.model.requests import Dependencies, RunRef
from rota.model.states import State
from rota.model.units import GIB, MIB, parse_cpus, parse_duration, parse_size
from rota.model.words import format_duration, format_size

DURATIONS = {"90s": 90, "30m": 1800, "1d12h": 129600, "1.5H": 5400, "2 hours": 7200, "1h 30min": 5400}
SLURM_DURATIONS = {"10": 600, "10:30": 630, "72:00:00": 259200, "1-2": 93600, "1-2:3": 93780, "0": None, "-1": None}
SIZES = {
    "512M": 512 * MIB,
    "32g": 32 * GIB,
    "1.5G": 1536 * MIB,
    "4GiB": 4 * GIB,
    "500Mi": 500 * MIB,
    "4000": 4000 * MIB,
}


@pytest.mark.parametrize(("text", "seconds"), (DURATIONS | SLURM_DURATIONS).items())
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "count", "model"),
    [("2", 2, None), ("A100:2", 2, "A100"), ("2Xa100", 2, "a100"), ("3g.40gb:1", 1, "3g.40gb"), ("4090:2", 2, "4090")],
)
def test_gpu_requests(text, count, model):
    assert GpuRequest.parse(text) == GpuRequest(count, model)


def test_a_model_is_matched_by_whole_words():
    def matches(wanted):
        models = ["A100-SXM4-80GB", "A10G", "A10", "GeForce RTX 4090", "H100 80GB HBM3"]
        return [model for model in models if GpuRequest(1, wanted).accepts(SlotKind(model))]

    assert matches("a10") == ["A10"]
    assert matches("A100") == matches("a100-80gb") == ["A100-SXM4-80GB"]
    assert matches("rtx4090") == matches("RTX 4090") == matches("4090") == ["GeForce RTX 4090"]


def test_a_mig_instance_weighs_its_compute_slices():
    weights = [SlotKind.mig(*pair).gpueq for pair in [("H200", "1c.3g.71gb"), ("A100", "3g.40gb"), ("A30", "1g.6gb")]]
    assert weights == [Fraction(1, 7), Fraction(3, 7), Fraction(1, 4)]


@pytest.mark.parametrize(
    "parse", [parse_duration, parse_size, parse_cpus, GpuRequest.parse, Array.parse, Dependencies.parse, RunRef.parse]
)
@given(st.text() | st.text("0123456789-:,%._?xgmhd ²٣", max_size=30))
def test_any_text_is_either_read_or_called_bad_input(parse, text):
    try:
        assert parse(text) == parse(f" {text} ")
    except BadInput as error:
        assert "\n" not in str(error)  # noqa: PT017


@given(st.integers(1, 10**8), st.integers(1, 1 << 49))
def test_what_rota_prints_can_be_typed_back(seconds, size):
    assert parse_duration(format_duration(seconds)) == seconds
    assert size * 0.9 <= parse_size(format_size(size)) <= size


@given(st.sets(st.integers(0, 60), min_size=1), st.integers(0, 60))
def test_indices_behave_as_a_set(indices, gone):
    held = Indices.of(indices)
    assert list(Array.parse(str(held)).indices) == list(held) == sorted(indices)
    assert list(held.without(gone)) == sorted(indices - {gone})
    assert (len(held), gone in held) == (len(indices), gone in indices)


def test_all_needs_every_condition_and_any_needs_one():
    every, either = Dependencies.parse("1,2"), Dependencies.parse("afterok:1?afterok:2")
    assert every.given(1, State.FAILED, True) is None
    assert every.given(1, State.COMPLETED, True) == Dependencies.parse("2")
    assert either.given(1, State.COMPLETED, True) == Dependencies()
    assert either.given(1, State.FAILED, True).given(2, State.FAILED, True) is None
