"""Sound input, damaged or swollen, and what a parser may spend on it."""

import re
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

from hypothesis import strategies as st

from rota.model.errors import RotaError

SWOLLEN = 50_000  # characters: a linear parser takes milliseconds over them, and a quadratic one many seconds
_CPU_SECONDS, _MEMORY = 3, 200 << 20
_AWKWARD = [
    *" \t\n\r\0\x1b\x85\xa0\u2028\ufeff\udcff\ud800²٣İ\u017f😀\u201c0-.:,;|%?*&!#$@=/\\'\"[]{}<>~_+",
    *("", "", "-1", "1e999", "nan", "inf", "0x10", "9" * 19, "9" * 400, "9" * 5000, "null", "true", "[]", "{}", ".."),
]


def _pieces(sample):
    return re.findall(r"[0-9]+|[A-Za-z_]+| +|.", sample, re.DOTALL)


@st.composite
def damaged(draw, samples):
    """A sample in which a few words or signs have given way to awkward ones, or to others of the samples'."""
    pieces = _pieces(draw(st.sampled_from(samples)))
    others = st.sampled_from(_AWKWARD) | st.sampled_from(_pieces(draw(st.sampled_from(samples))))
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(pieces)))
        pieces[at : at + draw(st.sampled_from([1, 1, 0, 2, 8]))] = [draw(others)]
    return "".join(pieces)


@st.composite
def swollen(draw, samples):
    """A sample in which one short stretch is repeated very often, and then perhaps spoilt."""
    pieces = _pieces(draw(st.sampled_from(samples)))
    at, length = draw(st.integers(0, len(pieces) - 1)), draw(st.sampled_from([1, 1, 2, 2, 3, 4, 6]))
    stretch = "".join(pieces[at : at + length])
    repeated = stretch * (draw(st.sampled_from([SWOLLEN, SWOLLEN, 300])) // len(stretch))
    rest = draw(st.sampled_from(["", "!", " ", "\n"])) + "".join(pieces[at + length :]) * draw(st.booleans())
    return "".join(pieces[:at]) + repeated + rest


class Overspent(BaseException):
    """No parser's `except Exception` may swallow it."""


@contextmanager
def on_a_budget():
    """The kernel counts this process's own computing, so load does not matter. Tracing would miss a regex's work."""

    def stop(*_):
        raise Overspent(f"It computed for over {_CPU_SECONDS} seconds.")

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGVTALRM, stop)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + _MEMORY, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGVTALRM, handler)


def refusal(parse, text):
    """The message, or None if it was read."""
    try:
        with on_a_budget():
            parse(text)
    except RotaError as error:
        message = str(error)
    else:
        return None
    assert 10 < len(message) < 1000
    return message
