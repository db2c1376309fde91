"""A TCP relay from a listening socket, inherited from another network namespace, to an address in its own."""

import asyncio
import socket
import sys
from contextlib import suppress


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()
    writer.close()


async def main(listener, host, port):
    async def relay(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection(host, int(port))
        except OSError:
            writer.close()
        else:
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    server = await asyncio.start_server(relay, sock=socket.socket(fileno=int(listener)))
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
