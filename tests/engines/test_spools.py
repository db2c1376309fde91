import asyncio
import gc
from itertools import groupby

import pytest

from rota.engines import spools
from rota.model.runs import AttemptId
from rota.node.spool import STDERR_RANGE, Spool


@pytest.mark.anyio
async def test_a_supervisor_that_goes_while_it_is_asked_leaves_no_error_for_the_log(tmp_path, monkeypatch):
    # This hides the error only when the collector happens to reach it first.
    monkeypatch.delattr(asyncio.StreamReaderProtocol, "__del__")
    spool, loop, logged = Spool(str(tmp_path)), asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: logged.append(context["message"]))
    with spool.listen() as listener:
        loop.call_soon(listener.close)  # once the question has connected, and before it is written
        assert not await spools.ask(spool, op="follow")
    await asyncio.sleep(0)
    gc.collect()
    assert logged == []


def spool_with(folder, **files):
    folder.mkdir()
    for name, data in files.items():
        (folder / name.replace("_", ".")).write_bytes(data)
    return Spool(str(folder))


@pytest.mark.anyio
async def test_a_progress_bars_redraws_are_read_in_a_few_chunks(tmp_path):
    ranges = b"".join(STDERR_RANGE.pack(at, at + 1) for at in range(100_000))
    spool = spool_with(tmp_path / "spool", log=b"e" * 100_000 + b"out", log_stderr=ranges)
    chunks = [chunk async for chunk in spools.read_log(spool, 90_000, None)]
    assert len(chunks) < 10
    assert b"".join(chunk.data for chunk in chunks if chunk.stderr) == b"e" * 10_000
    assert chunks[-1] == (b"out", False)


@pytest.mark.anyio
@pytest.mark.parametrize("offset", [0, 1, 2, 3, 9001])
async def test_stdout_and_stderr_stay_apart_from_any_offset(tmp_path, offset):
    log, ranges = b"ooee" * 5000, b"".join(STDERR_RANGE.pack(at, at + 2) for at in range(2, 20_000, 4))
    spool = spool_with(tmp_path / "spool", log=log, log_stderr=ranges)
    chunks = [chunk async for chunk in spools.read_log(spool, offset, None)]
    assert chunks == [(bytes(run), letter == ord("e")) for letter, run in groupby(log[offset:])]


def test_an_attempt_that_printed_nothing_leaves_no_file(tmp_path):
    spools.release(tmp_path, AttemptId(1000, 1), spool_with(tmp_path / "spool", log=b"", status=b"{}", spec=b"{}"))
    assert list(tmp_path.iterdir()) == []


def test_an_earlier_log_of_the_same_id_is_set_aside(tmp_path):
    for text in (b"earlier", b"later"):
        spools.release(tmp_path, AttemptId(1000, 1), spool_with(tmp_path / "spool", log=text))
    assert (tmp_path / "logs/1/1000.1/log").read_bytes() == b"later"
    assert [each.read_bytes() for each in tmp_path.glob("logs/1/1000.1.replaced-*/log")] == [b"earlier"]


def test_a_stray_folder_in_a_spool_does_not_stop_its_release(tmp_path):
    spool = spool_with(tmp_path / "spool", log=b"text", stray=b"")
    (tmp_path / "spool/old/older").mkdir(parents=True)
    spools.release(tmp_path, AttemptId(1000, 1), spool)
    assert [each.name for each in (tmp_path / "logs/1/1000.1").iterdir()] == ["log"]
