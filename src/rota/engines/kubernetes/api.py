"""Calls to a cluster's API server.

kubernetes_asyncio finds the credentials. The calls are made directly, since its models cost far more than the JSON.
"""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration

from rota.engines.kubernetes.settings import Settings
from rota.engines.protocol import Unreachable

Json = dict[str, Any]

_TIMEOUT = 30
_WATCH_SECONDS = 120
_LONGEST_EVENT = 2 << 20  # etcd stores nothing larger


class Declined(Unreachable):
    """The API server understood, and said no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Credentials(NamedTuple):
    configuration: Configuration
    tls: ssl.SSLContext


class Api:
    """A client of one cluster's API server. Every call may raise Unreachable."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.pods = f"/api/v1/namespaces/{settings.namespace}/pods"
        self.secrets = f"/api/v1/namespaces/{settings.namespace}/secrets"
        # Each running pod keeps a connection.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=_LONGEST_EVENT)
        self._credentials: _Credentials | None = None
        self._loading, self._in_flight = asyncio.Lock(), asyncio.Semaphore(32)

    async def close(self) -> None:
        await self._session.close()

    async def call(self, method: str, path: str, body: object = None, **query: str | int) -> Json:
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT)
        async with self._in_flight, self._request(method, path, json=body, params=query, timeout=timeout) as response:
            answer: Json = await response.json()
            return answer

    async def watch(self, path: str, version: str) -> AsyncGenerator[Json, None]:
        """Yield the events since that version. It ends every so often, so that a dead connection is noticed."""
        query = {"watch": 1, "resourceVersion": version, "allowWatchBookmarks": 1, "timeoutSeconds": _WATCH_SECONDS}
        timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + _TIMEOUT, connect=_TIMEOUT)
        async with self._request("GET", path, params=query, timeout=timeout) as response:
            async for line in response.content:
                if (event := json.loads(line))["type"] == "ERROR":
                    raise Declined(event["object"]["code"], event["object"]["message"])
                yield event

    async def forward(self, pod: str, port: int) -> aiohttp.ClientWebSocketResponse:
        """Open a WebSocket that is forwarded to a port of the pod."""
        credentials = await self._load()
        url, options = await _options(credentials, f"{self.pods}/{pod}/portforward?ports={port}")
        with broken_as_unreachable():
            try:
                async with asyncio.timeout(_TIMEOUT):
                    socket: aiohttp.ClientWebSocketResponse = await self._session.ws_connect(
                        url, protocols=["v4.channel.k8s.io"], heartbeat=2 * _TIMEOUT, **options
                    )
                    return socket
            except aiohttp.WSServerHandshakeError as error:
                if error.status == HTTPStatus.UNAUTHORIZED:
                    self._forget(credentials)
                raise Declined(error.status, f"no port could be forwarded (HTTP {error.status})") from None

    @asynccontextmanager
    async def _request(self, method: str, path: str, **more: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """Make a request. Credentials that have expired are loaded again, which runs a kubeconfig's `exec` command."""
        for last_try in (False, True):
            credentials = await self._load()
            url, options = await _options(credentials, path)
            with broken_as_unreachable():
                async with self._session.request(method, url, allow_redirects=False, **options, **more) as response:
                    if response.status < HTTPStatus.MULTIPLE_CHOICES:
                        yield response
                        return
                    if response.status != HTTPStatus.UNAUTHORIZED:
                        raise await _error(response)
            self._forget(credentials)
            if last_try:
                raise Unreachable("the cluster does not accept its credentials")

    def _forget(self, credentials: _Credentials) -> None:
        if self._credentials is credentials:
            self._credentials = None

    async def _load(self) -> _Credentials:
        async with self._loading:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    self._credentials = self._credentials or await _find_credentials(self._settings)
            except Exception as error:  # the loader lets through whatever a bad file makes it meet
                where = self._settings.kubeconfig or "the server's surroundings"
                raise Unreachable(f"no credentials could be had from {where}: {_phrase(error)}") from None
            return self._credentials


async def _find_credentials(settings: Settings) -> _Credentials:
    found = Configuration()
    if "KUBERNETES_SERVICE_HOST" in os.environ and not (settings.kubeconfig or settings.context):
        config.load_incluster_config(found)
    else:
        if settings.kubeconfig:
            os.close(os.open(settings.kubeconfig, os.O_RDONLY))  # the loader takes a missing file for an empty one
        await config.load_kube_config(settings.kubeconfig, settings.context, found, persist_config=False)
    tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # older clusters' own authorities do not meet it
    if found.cert_file:
        tls.load_cert_chain(found.cert_file, found.key_file)
    if not found.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return _Credentials(found, tls)


async def _options(credentials: _Credentials, path: str) -> tuple[str, dict[str, Any]]:
    found = credentials.configuration
    token = await found.get_api_key_with_prefix("BearerToken")
    headers = {"User-Agent": "rota"} | ({"Authorization": token.strip()} if token else {})
    options = {"headers": headers, "ssl": credentials.tls, "server_hostname": found.tls_server_name}
    return f"{found.host}{path}", options | {"proxy": found.proxy}


async def _error(response: aiohttp.ClientResponse) -> Unreachable:
    try:
        message = _phrase((await response.json())["message"])
    except (aiohttp.ContentTypeError, ValueError, KeyError, TypeError):
        message = f"its API server answered {response.status} {response.reason}"
    passing = response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return Unreachable(message) if passing else Declined(response.status, message)


@contextmanager
def broken_as_unreachable() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Unreachable("its API server did not answer in time") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise Unreachable(_phrase(error)) from None


def _phrase(said: object) -> str:
    text = getattr(said, "strerror", None) if isinstance(said, FileNotFoundError | PermissionError) else None
    if text and (name := getattr(said, "filename", None)):
        return f"{name}: {text}"
    return " ".join(str(said).split()).rstrip(".")[:600] or type(said).__name__
