import asyncio
import gc

import pytest

from rota.engines import spooled
from rota.supervisor.spool import Spool


@pytest.mark.anyio
async def test_a_supervisor_that_goes_while_it_is_asked_leaves_no_error_for_the_log(tmp_path, monkeypatch):
    # This hides the error only when the collector happens to reach it first.
    monkeypatch.delattr(asyncio.StreamReaderProtocol, "__del__")
    spool, loop, logged = Spool(str(tmp_path)), asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: logged.append(context["message"]))
    with spool.listen() as listener:
        loop.call_soon(listener.close)  # once the question has connected, and before it is written
        assert not await spooled.ask(spool, op="follow")
    await asyncio.sleep(0)
    gc.collect()
    assert logged == []
