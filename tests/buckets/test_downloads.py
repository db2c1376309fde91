"""What is fetched from a store is checked against its checksum, and a listing names what it leaves out."""

import socket
import socketserver
import threading
from contextlib import suppress

import pytest

GOOD, BAD = b"weights-0000", b"weights-0001"


@pytest.fixture
def damaging(minio):
    """The endpoint of a proxy that changes one byte of each file that it passes on from the store."""

    def pass_on(source, target, change):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data.replace(GOOD, BAD) if change else data)
            target.shutdown(socket.SHUT_WR)

    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", minio.port)) as store:
                threading.Thread(target=pass_on, args=(self.request, store, False), daemon=True).start()
                pass_on(store, self.request, True)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_a_job_does_not_start_on_a_copy_that_was_damaged(lab, minio, damaging):
    minio.new_bucket().add_to(lab, "data", "--copy", endpoint=damaging)["model"] = GOOD
    ended = lab.finish(lab.submit("--bucket", "data:/data", "--", "touch", "started"))
    assert "'model' was fetched twice, and does not have the store's checksum" in ended["reason"]
    assert not (lab.folder / "started").exists()


def test_cp_keeps_no_file_that_was_damaged(lab, minio, damaging):
    minio.new_bucket().add_to(lab, endpoint=damaging)["model"] = GOOD
    refused = lab("cp", "data:model", ".", status=None)
    assert (bool(refused.returncode), "damaged" in refused.stderr) == (True, True)
    assert not (lab.folder / "model").exists()


def test_a_file_whose_etag_is_no_checksum_is_fetched(lab, minio):
    minio.new_bucket().encrypt().add_to(lab)["model"] = GOOD
    assert lab("cp", "data:model", "-").stdout == GOOD.decode()


def test_what_a_workspace_cannot_send_is_named(lab):
    lab("run", "--", "sh", "-c", "cd $ROTA_WORKSPACE; mkdir d; touch d/file; ln -s /etc d/outside; mkfifo d/pipe")
    for command in (("cp", "workspace:d", "."), ("files", "workspace:d")):
        said = lab(*command).stderr
        assert ("Skipped 'workspace:d/outside'" in said, "Skipped 'workspace:d/pipe'" in said) == (True, True)
    assert [path.name for path in (lab.folder / "d").iterdir()] == ["file"]
