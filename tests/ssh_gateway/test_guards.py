"""What bounds the ways into a run, and keeps other users out of them."""

import asyncio
import socket

import asyncssh
import pytest

from rota.node.exec.programs.notebook import _is_ours
from rota.server.features.services.addresses import Addresses
from rota.server.features.services.proxy import exchanges
from rota.server.features.services.proxy.serving import Proxy
from rota.server.features.ssh_gateway import connections
from rota.server.features.ssh_gateway.service import Keys
from rota.server.runs.service import Runs
from tests.support.in_process import serving
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.waiting import eventually


def test_jupyterlab_takes_only_its_owners_connections(shared):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        call = f"import socket; socket.create_connection({listener.getsockname()}).recv(1)"
        for caller, taken in ((shared, True), (shared.bob, False)):
            with caller.popen("python3", "-c", call), listener.accept()[0] as connection:
                assert _is_ours(connection) == taken


@pytest.mark.anyio
async def test_a_persons_ssh_channels_are_capped_and_come_free_again(tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CHANNELS", 2)
    key = asyncssh.generate_private_key("ssh-ed25519")
    async with Cluster(tmp_path / "cluster") as cluster, serving(tmp_path, SlowEngine(cluster)) as server:
        await server.core[Keys].add(server.me, key.export_public_key().decode())
        run = await server.reach(ref := await server.submit("exec sleep 1000"), "running")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ours, theirs = socket.create_connection(listener.getsockname()), listener.accept()[0]
        serving_ssh = asyncio.create_task(
            connections.serve(server.core, server.me, run, await asyncio.open_connection(sock=theirs))
        )
        try:
            async with asyncssh.connect(sock=ours, known_hosts=None, client_keys=[key], config=None) as ssh:
                for _ in range(3):
                    with pytest.raises(asyncssh.ChannelOpenError, match="listens"):
                        await ssh.open_unix_connection(str(tmp_path / "nothing"))
                first, _ = [await ssh.create_process("cat") for _ in range(2)]
                with pytest.raises(asyncssh.ChannelOpenError, match="which is the limit"):
                    await ssh.create_process("cat")
                first.close()
                await first.wait_closed()
                assert (await ssh.run("echo hi")).stdout == "hi\n"
            await serving_ssh
            await eventually(lambda: not connections._channels[server.me.person.id])
        finally:
            await server.core[Runs].cancel(server.me, ref)
            await server.reach(ref, "cancelled")


@pytest.mark.anyio
async def test_the_proxy_gives_up_on_an_upload_that_stalls(tmp_path, monkeypatch):
    monkeypatch.setattr(exchanges, "_TO_SEND", 0.1)
    async with Cluster(tmp_path / "cluster") as cluster, serving(tmp_path, SlowEngine(cluster)) as server:
        path, listener = tmp_path / "socket", socket.create_server(("127.0.0.1", 0))
        listen = f"import socket, time; s = socket.socket(1); s.bind('{path}'); s.listen(); time.sleep(1000)"
        run = await server.reach(ref := await server.submit(f'exec python3 -c "{listen}"'), "running")
        try:
            await eventually(path.exists)
            _, _, host, target = (await server.core[Addresses].link_to_run(run, str(path))).split("/", 3)
            async with Proxy(server.core).serving([listener], None):
                reader, writer = await asyncio.open_connection(*listener.getsockname())
                writer.write(f"POST /{target} HTTP/1.1\r\nHost: {host}\r\nContent-Length: 1000000\r\n\r\nx".encode())
                assert (await reader.readline()).startswith(b"HTTP/1.1 408")
                writer.close()
        finally:
            await server.core[Runs].cancel(server.me, ref)
            await server.reach(ref, "cancelled")
