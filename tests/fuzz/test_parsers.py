"""Whatever it is given, a parser reads it or refuses it in a few words of Rota's own, at little cost."""

import pytest
from hypothesis import given, settings

from tests.fuzz.damage import damaged, refusal, swollen
from tests.fuzz.parsers import PARSERS


@pytest.mark.parametrize("name", PARSERS)
@pytest.mark.parametrize(("harm", "fewer"), [(damaged, 2), (swollen, 12)], ids=["damaged", "swollen"])
def test_harmed_input_is_read_or_refused(name, harm, fewer):
    parse, samples = PARSERS[name]

    @settings(max_examples=settings.default.max_examples // fewer)
    @given(harm(samples))
    def check(text):
        refusal(parse, text)

    check()


def test_every_sample_is_sound():
    refused = [text for parse, samples in PARSERS.values() for text in samples if refusal(parse, text)]
    assert refused == [PARSERS["upload_archive"][1][-1]]  # which has the kinds of entry that Rota never packs
