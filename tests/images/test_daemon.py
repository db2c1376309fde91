"""What the tests' own daemons are too old to say."""

import asyncio
import json

import pytest

from rota.engines.local.containers.daemon import Daemon, Failed


@pytest.mark.parametrize("news", [{"error": "no space"}, {"errorDetail": {"message": "no space"}}])
def test_a_build_that_fails_is_seen_to_however_the_daemon_words_it(tmp_path, news):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + json.dumps(news).encode())
        writer.close()

    async def build():
        async with await asyncio.start_unix_server(answer, socket := str(tmp_path / "socket")):
            daemon = Daemon([socket])
            try:
                return [step async for step in daemon.follow("/build")]
            finally:
                await daemon.close()

    with pytest.raises(Failed, match="no space"):
        asyncio.run(build())
