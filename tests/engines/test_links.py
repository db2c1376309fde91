"""A connection to a real liaison, on this machine."""

import asyncio
from functools import partial

import pytest

from rota.engines.links import Link

pytestmark = pytest.mark.anyio


async def test_a_call_that_is_cancelled_as_its_answer_comes_is_cancelled(tmp_path):
    """Or a loop that makes calls would outlive its engine, and the server could not stop."""
    link = await Link.start(partial(asyncio.create_subprocess_exec, "bash", "-s"))
    try:
        assert await link.open(None, "")
        call = asyncio.create_task(link.call(list[str], "names", folder=str(tmp_path)))
        await asyncio.sleep(0)
        (answer,) = link._answers.values()
        answer.set_result(([], None))
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
    finally:
        await link.close()
