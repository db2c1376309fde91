"""Sorts the clouds' many errors into a few kinds."""

import re
from collections.abc import Iterator

from rota.engines.cloud.messages import ErrorKind, Failure

_SIGNS = {
    ErrorKind.CREDENTIALS: r"credential|AuthFailure|Authenticat|Unauthorized|AuthorizationFailed|AccessDenied|"
    r"ExpiredToken|InvalidClientTokenId|SignatureDoesNotMatch|RefreshError|az login|api.key|permission",
    ErrorKind.QUOTA: r"quota|(?<!Request)LimitExceeded|MaxSpotInstanceCountExceeded",
    ErrorKind.CAPACITY: r"Insufficient\w*Capacity|RESOURCE_POOL_EXHAUSTED|AllocationFailed|SkuNotAvailable|"
    r"no longer any instances|no instances .*available|does not have the resources|"
    r"Timed out waiting for Azure instances",  # SkyPilot does not read the answer when it starts a stopped one
}


class Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def failure_of(error: BaseException) -> Failure:
    """Classify an error, by its innermost cause first. SkyPilot wraps a provider's error, which says more."""
    if isinstance(error, Failed):
        return error.failure
    said = [(type(each).__name__, _words(each)) for each in _causes(error)][::-1]
    for error_kind in (ErrorKind.QUOTA, ErrorKind.CAPACITY, ErrorKind.CREDENTIALS):
        for kind, words in said:
            if re.search(_SIGNS[error_kind], f"{kind} {words}", re.IGNORECASE):
                return Failure(error_kind, words)
    return Failure(ErrorKind.OTHER, ": ".join(dict.fromkeys([said[-1][1], said[0][1]])))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _words(error: BaseException) -> str:
    details = [f"{each.get('code')}: {each.get('message')}" for each in getattr(error, "errors", None) or ()]
    text = re.sub(r"\x1b\[[0-9;]*m", "", "; ".join(map(str, details)) or str(error) or type(error).__name__)
    return " ".join(text.split()).rstrip(".")[:500]
