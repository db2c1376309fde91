"""OpenID Connect's code flow, with PKCE. Authlib checks the token's signature, issuer, audience, time and nonce."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from httpx2 import HTTPError
from joserfc.errors import JoseError

from rota.model.errors import NotAllowed, Unavailable
from rota.model.text import decode
from rota.server.people.sign_in.model import Provider, Vouched

_TIMEOUT = 20
_GROUPS_AT_ONCE = 20  # the most that Microsoft Graph checks in one call
_GROUP_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Flow(NamedTuple):
    """The values that the browser keeps while it is at the provider."""

    state: str
    nonce: str
    code_verifier: str


class Client:
    """The server's OpenID Connect client for one provider."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        try:
            secret = decode(provider.secret_file.read_bytes()).strip() if provider.secret_file else None
        except OSError as error:
            raise Unavailable(f"The server cannot read secret_file, of [sign_on]: {error.strerror}.") from None
        self._client: Any = OAuth().register(
            "provider",
            client_id=provider.client_id,
            client_secret=secret,
            server_metadata_url=f"{provider.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"scope": " ".join(provider.scopes), "code_challenge_method": "S256"},
        )

    async def begin(self, back: str) -> tuple[str, Flow]:
        """Return the provider's URL to send the browser to, and the values for it to keep."""
        async with _provider_errors():
            made = await self._client.create_authorization_url(back)
        return made["url"], Flow(*(made[name] for name in Flow._fields))

    async def finish(self, back: str, flow: Flow, code: str) -> Vouched:
        """Exchange the provider's code for the person's identity."""
        async with _provider_errors():
            token = await self._client.fetch_access_token(back, code=code, code_verifier=flow.code_verifier)
            token["userinfo"] = claims = await self._client.parse_id_token(token, flow.nonce)
            if not claims:
                raise NotAllowed("The provider sent no ID token.")
            # Many providers keep the ID token small, and say the rest only when asked.
            wanting = not {"email", self._provider.groups_claim} <= claims.keys()
            if wanting and "userinfo_endpoint" in self._client.server_metadata:
                claims = completed(claims, await self._client.userinfo(token=token))
            if self._groups_are_left_out(claims):
                claims = {**claims, self._provider.groups_claim: await self._ask_for_groups(token)}
        return self._vouched(claims)

    def _groups_are_left_out(self, claims: Mapping[str, Any]) -> bool:
        """Return whether the person has groups that the provider did not list, as Entra does not past 200."""
        name = self._provider.groups_claim
        elsewhere = name in claims.get("_claim_names", ()) or (name == "groups" and "hasgroups" in claims)
        return elsewhere and name not in claims and bool(self._provider.teams)

    async def _ask_for_groups(self, token: Mapping[str, Any]) -> list[str]:
        """Ask Microsoft Graph which of the mapped groups the person is in.

        If it does not say, the sign-in is refused: to go on would either take their teams away or renew them unchecked.
        """
        host, wanted = self._client.server_metadata.get("msgraph_host"), list(self._provider.teams)
        if not (host and all(map(_GROUP_ID.fullmatch, wanted))):
            raise _groups_unknown("have the provider send only the groups that are assigned to this application")
        url = f"{urlsplit(self._provider.issuer).scheme}://{host}/v1.0/me/checkMemberGroups"
        groups: list[str] = []
        for start in range(0, len(wanted), _GROUPS_AT_ONCE):
            answer = await self._client.post(
                url, json={"groupIds": wanted[start : start + _GROUPS_AT_ONCE]}, token=token
            )
            if answer.status_code in (401, 403):
                raise _groups_unknown('add "User.Read" to scopes, under [sign_on]')
            groups += answer.raise_for_status().json()["value"]
        return groups

    def _vouched(self, claims: Mapping[str, Any]) -> Vouched:
        verified = claims.get("email_verified", self._provider.trust_email) in (True, "true")
        email, groups = claims.get("email"), claims.get(self._provider.groups_claim) or []
        return Vouched(
            f"{claims['iss']} {claims['sub']}",
            email.lower() if verified and isinstance(email, str) and email.isascii() and "@" in email else None,
            frozenset(map(str, groups if isinstance(groups, list) else [groups])),
        )


def _groups_unknown(fix: str) -> NotAllowed:
    return NotAllowed(
        "You are in too many groups for your provider to list, so Rota cannot check your teams.\n"
        f"They have not changed. Ask an admin to {fix}."
    )


def completed(signed: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ID token's claims, with the rest from the UserInfo endpoint.

    Both must be about the same person, which Authlib does not check.
    """
    if more.get("sub") != signed["sub"]:
        raise NotAllowed("The provider's answer was not accepted: its two parts are about different people.")
    if signed.get("email", more.get("email")) != more.get("email"):
        more = {name: value for name, value in more.items() if name != "email_verified"}  # that is another address
    return {**more, **signed}


@asynccontextmanager
async def _provider_errors() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_TIMEOUT):
            yield
    except (AuthlibBaseError, JoseError) as error:
        raise NotAllowed(f"The provider's answer was not accepted: {str(error)[:200]}") from None
    except (HTTPError, TimeoutError, ValueError, RuntimeError) as error:
        why = str(error).partition("\n")[0][:200] or "no answer"
        raise Unavailable(f"The provider cannot be reached: {why}.\n`rota console` still signs you in.") from None
