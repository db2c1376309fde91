"""A connection to a real remote helper, on this machine."""

import asyncio
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from rota.engines.remote.connection import HelperConnection
from rota.engines.remote.mirrors import Mirror
from rota.engines.slurm.cluster import SlurmCommands
from rota.engines.slurm.storage import bring_log
from rota.node.remote import helper
from rota.node.spool import Spool

pytestmark = pytest.mark.anyio


async def test_a_call_that_is_cancelled_as_its_answer_comes_is_cancelled(tmp_path):
    """Or a loop that makes calls would outlive its engine, and the server could not stop."""
    connection = await HelperConnection.start(partial(asyncio.create_subprocess_exec, "bash", "-s"))
    try:
        assert await connection.open(None, "")
        call = asyncio.create_task(connection.call(list[str], "names", folder=str(tmp_path)))
        await asyncio.sleep(0)
        (answer,) = connection._answers.values()
        answer.set_result(([], None))
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
    finally:
        await connection.close()


async def test_a_log_that_stays_on_the_cluster_is_told_of_again_by_a_server_that_died_before_saving_that(tmp_path):
    connection = await HelperConnection.start(partial(asyncio.create_subprocess_exec, "bash", "-s"))
    try:
        assert await connection.open(None, "")
        cluster = SlurmCommands(connection, SimpleNamespace(folder=str(tmp_path)), {}, "own", "zipapp")
        (spool := Path(cluster.spool("1000.1").path)).mkdir(parents=True)
        with (spool / "log").open("wb") as log:
            log.truncate(8 << 40)  # a hole, which takes no room where it is
        told = [await bring_log(cluster, Mirror(Spool(str(tmp_path)), False), "1000.1") for _ in range(2)]
        await cluster.remove([str(spool)])
    finally:
        await connection.close()
    size = (kept := tmp_path / "own/logs/1000.1.log").stat().st_size
    kept.unlink()
    assert size == 8 << 40
    assert [f"It is at {kept} on" in each for each in told] == [True, True]


def test_a_cluster_folder_with_an_unset_variable_is_refused():
    with pytest.raises(OSError, match="does not set"):
        helper.surroundings("$NO_SUCH_SCRATCH/rota")
