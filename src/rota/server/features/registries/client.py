"""Asks a registry whether it takes a login, as `docker login` does."""

from __future__ import annotations

import asyncio
import json
import re
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from rota.model.errors import Refused
from rota.model.storage.registries import DOCKER_HUB, DOCKER_HUB_API, Login

if TYPE_CHECKING:
    import httpx2

_TIMEOUT = 15
_LONGEST_ANSWER = 1 << 16
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]+){3})(:[0-9]+)?")


class Unchecked(Exception):
    """The registry could not be asked, for the reason in the message."""


class _Answer(NamedTuple):
    status: int
    challenge: str  # how to log in
    body: bytes


async def check_login(login: Login) -> None:
    """Raise Refused, with the registry's own words, if it does not take the login. Raises Unchecked."""
    import httpx2

    try:
        async with asyncio.timeout(_TIMEOUT), httpx2.AsyncClient(timeout=None) as client:
            answer = await _log_in(client, login)
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ValueError) as error:
        # What a server that speaks no HTTP said is not for the caller, who may have no other way to reach it.
        raise Unchecked(str(error) if isinstance(error, httpx2.ConnectError) else "no usable answer came") from None
    if answer.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise Refused(f"{login.host} refused the login of {login.username}: {_words(answer)}.")
    if answer.status != HTTPStatus.OK:
        raise Unchecked(f"it answered with HTTP {answer.status}")


async def _log_in(client: httpx2.AsyncClient, login: Login) -> _Answer:
    """Return the answer to the login. A password goes without TLS only to this machine."""
    import httpx2

    is_local = bool(_LOOPBACK.fullmatch(login.host))
    url = f"https://{DOCKER_HUB_API if login.host == DOCKER_HUB else login.host}/v2/"
    try:
        answer = await _get(client, url)
    except httpx2.TransportError:
        if not is_local:
            raise
        answer = await _get(client, url := url.replace("https", "http", 1))
    if answer.status == HTTPStatus.OK:
        raise Unchecked("it asks for no password")
    if answer.status != HTTPStatus.UNAUTHORIZED:
        raise Unchecked(f"it answered with HTTP {answer.status}")
    if not answer.challenge.lower().startswith("bearer"):
        return await _get(client, url, login)
    fields = dict(re.findall(r'(\w+)="([^"]*)"', answer.challenge))
    realm = urlsplit(fields.get("realm", ""))
    if realm.scheme != "https" and not (is_local and _LOOPBACK.fullmatch(realm.netloc)):
        raise Unchecked("its token service does not use https")
    query = {"service": fields.get("service", ""), "account": login.username}
    return await _get(client, str(httpx2.URL(fields["realm"]).copy_merge_params(query)), login)


async def _get(client: httpx2.AsyncClient, url: str, login: Login | None = None) -> _Answer:
    auth, body = (login.username, login.password) if login else None, b""
    async with client.stream("GET", url, auth=auth, headers={"Accept-Encoding": "identity"}) as response:
        async for piece in response.aiter_raw():
            if len(body := body + piece) > _LONGEST_ANSWER:
                break
        return _Answer(response.status_code, response.headers.get("www-authenticate", ""), body)


def _words(answer: _Answer) -> str:
    """Return the message in a refusal, in the form of either a registry or Docker Hub's token service."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        said = json.loads(answer.body)
        message = said["errors"][0]["message"] if "errors" in said else said["details"]
        return "".join(filter(str.isprintable, str(message)))[:300].rstrip(".")
    return HTTPStatus(answer.status).phrase
