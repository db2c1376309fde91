"""Calls to the API's port, as any HTTP client would make them."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit


def connect(url):
    return closing(HTTPConnection(urlsplit(url).netloc, timeout=60))


def status_of(url, route, token=None, body=None, headers=None):
    """Send a request and return its status. `route` is a method and a path, such as "GET /v1/runs"."""
    headers = {"Content-Type": "application/json", **(headers or {})}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    with connect(url) as connection:
        connection.request(*route.split(), None if body is None else json.dumps(body), headers)
        return connection.getresponse().status
