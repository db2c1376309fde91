"""A real MinIO of the tests' own, and rclone for a server to reach it with."""

import ctypes
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.lab import until

ACCESS_KEY, SECRET_KEY = "rota-test-key", "never-shown-0f3a9c71"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
_KMS_KEY = "rota-test"


def program(name):
    found = shutil.which(name, path=f"{os.environ.get('ROTA_TEST_STORAGE', '/nonexistent')}/bin:{os.environ['PATH']}")
    return found or pytest.skip(f"needs {name} in ROTA_TEST_STORAGE/bin, or on PATH")


def give_rclone(home):
    """Make rclone available to the server whose folder is `home`."""
    (home / "bin").mkdir(mode=0o755, exist_ok=True)
    with suppress(FileExistsError):
        (home / "bin" / "rclone").symlink_to(program("rclone"))


class Minio:
    """A running MinIO on loopback, as a context manager."""

    def __init__(self):
        self._program, self._process = program("minio"), None
        self.folder = Path(tempfile.mkdtemp(prefix="rota-minio-"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        offline = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        account = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "HOME": str(self.folder)}
        account["MINIO_KMS_SECRET_KEY"] = f"{_KMS_KEY}:{'A' * 43}="
        self._process = subprocess.Popen(
            [self._program, "server", "--quiet", f"--address=127.0.0.1:{self.port}", self.folder / "data"],
            env=offline | account | {"MINIO_CI_CD": "on"},  # without which it sets aside a gigabyte of memory
            stdout=subprocess.DEVNULL,
        )
        until(self._answers)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    @contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def reachable_from(self, pid, host):
        """Make MinIO reachable at `host` in the network namespace of process `pid`, a test's cluster."""

        def listen():
            with open(f"/proc/{pid}/ns/net") as namespace:
                assert not ctypes.CDLL(None).setns(namespace.fileno(), 0)
            return socket.create_server((host, 0))

        with ThreadPoolExecutor(1) as thread, thread.submit(listen).result() as listener:
            words = [Path(__file__).with_name("relay.py"), str(listener.fileno()), "127.0.0.1", str(self.port)]
            with subprocess.Popen([sys.executable, "-P", *words], pass_fds=[listener.fileno()]) as relay:
                try:
                    yield f"http://{host}:{listener.getsockname()[1]}"
                finally:
                    relay.kill()

    @cached_property
    def client(self):
        """A boto3 client, so that what Rota wrote is not read back by the same code."""
        import boto3
        from botocore.config import Config

        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            region_name="us-east-1",
            config=Config(proxies={}, request_checksum_calculation="when_required"),
        )

    def new_bucket(self):
        return StoredBucket(self)

    def _answers(self):
        assert self._process.poll() is None, "MinIO did not start"
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{self.endpoint}/minio/health/cluster", timeout=5):
            return True


class StoredBucket:
    """A bucket as MinIO holds it. `bucket["key"]` reads or writes an object's bytes."""

    def __init__(self, minio):
        self._minio, self.name = minio, f"test-{secrets.token_hex(4)}"
        minio.client.create_bucket(Bucket=self.name)

    def add_to(self, admin, name="data", *options, prefix="", endpoint=None):
        give_rclone(admin.home)
        where = f"s3://{self.name}/{prefix}", "--endpoint", endpoint or self._minio.endpoint
        admin("bucket", "add", name, *where, *options, env=CREDENTIALS)
        return self

    def encrypt(self):
        """Encrypt objects that are written from now on, so that their ETags are not their MD5s."""
        rule = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": _KMS_KEY}}
        self._minio.client.put_bucket_encryption(Bucket=self.name, ServerSideEncryptionConfiguration={"Rules": [rule]})
        return self

    def __setitem__(self, key, data):
        self._minio.client.put_object(Bucket=self.name, Key=key, Body=data)

    def __getitem__(self, key):
        return self.open(key).read()

    def open(self, key):
        return self._minio.client.get_object(Bucket=self.name, Key=key)["Body"]

    def listing(self):
        """Return what MinIO lists for each object, by key. Folder markers are left out."""
        pages = self._minio.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return {each["Key"]: each for page in pages for each in page.get("Contents", ()) if each["Key"][-1] != "/"}

    def contents(self):
        return {key: self[key] for key in self.listing()}
