"""What each section of config.toml may say, and the settings that it stands for."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from rota.engines.local.containers.daemon import usual_sockets
from rota.engines.local.settings import ContainerSettings, Settings
from rota.model.errors import BadInput, quoted
from rota.model.gpus import SlotKind
from rota.model.notifications import checked_email
from rota.model.pools import Taint
from rota.model.sizes import MAX_CALLS, MAX_QUEUED
from rota.model.storage.mounts import Mount, MountKind, absolute_path
from rota.model.storage.registries import SiteAccount, SiteRegistry, site_address
from rota.model.units import parse_cpus, parse_size, parse_sized, parse_span
from rota.server.features.notifications.channels import Channels, Relay, checked_url
from rota.server.people.sign_in.model import Provider
from rota.server.settings import Settings as ServerSettings

T = TypeVar("T")


def _parsed(parse: Callable[[str], T]) -> BeforeValidator:
    def validate(value: object) -> T:
        try:
            return parse(str(value))
        except BadInput as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


def _address(text: str, example: str = "127.0.0.1:8470") -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", text.strip())
    if not match or int(match[3]) > 65535:
        raise BadInput(f"{quoted(text)} is not an address. Write it with a port, like {example}.")
    return match[1] or match[2], int(match[3])


def _public_url(text: str) -> str:
    url = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"https://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?", url):
        raise BadInput(f"{quoted(text)} is not an https address with no path. Write it like https://gpu1.example.org.")
    return url


def _issuer(text: str) -> str:
    if not re.fullmatch(r"(https://[^/\s]+|http://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?)(/\S*)?", text.strip()):
        raise BadInput(f"{quoted(text)} is not an https address. Write it like https://login.example.org.")
    return text.strip().removesuffix("/.well-known/openid-configuration")  # which is what providers give to copy


def _domain(text: str) -> str:
    if not (match := re.fullmatch(r"@?([A-Za-z0-9.-]+)", text.strip())):
        raise BadInput(f"{quoted(text)} is not a domain. Write it like example.org.")
    return match[1]


def _origin(text: str) -> tuple[str, str, int | None]:
    """Parse the services' URL. Each service gets a subdomain of its host, so that cannot be an IP address."""
    match = re.fullmatch(r"(https?)://((?:[a-z0-9-]+\.)*[a-z][a-z0-9-]*)(?::([0-9]{1,5}))?/?", text.strip().lower())
    if not match or int(match[3] or 0) > 65535:
        raise BadInput(f"{quoted(text)} is not a URL with a host name. Write it like https://apps.example.org:8471.")
    return match[1], match[2], int(match[3]) if match[3] else None


def _profile(text: str) -> str:
    SlotKind.mig("", text.strip())
    return text.strip()


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)


class SimulatedCard(_Section):
    """One entry of `simulated_gpus` under [local]."""

    model: str = Field(min_length=1, max_length=64)
    count: int = Field(1, ge=0, le=1024)
    mig: list[Annotated[str, _parsed(_profile)]] = Field([], max_length=7)

    def kinds(self) -> tuple[SlotKind, ...]:
        return tuple(SlotKind.mig(self.model, profile) for profile in self.mig) or (SlotKind(self.model),)

    def model_post_init(self, _: object) -> None:
        if sum(kind.gpueq for kind in self.kinds()) > 1:
            raise ValueError(f"{', '.join(self.mig)} do not fit on one {self.model}.")


class Local(_Section):
    """[local]: this machine, as the node of the built-in pool."""

    enabled: bool = True
    cpus: Annotated[int | None, _parsed(parse_cpus)] = None
    memory: Annotated[int | None, _parsed(parse_sized), Field(gt=0)] = None
    simulated_gpus: list[SimulatedCard] | None = None
    simulated_readings: Annotated[str | None, _parsed(absolute_path)] = None
    max_processes: int | None = Field(default=None, ge=16, le=4_194_304)
    outside_memory: Annotated[int, _parsed(parse_size)] = Settings().outside_memory
    ignore_processes: list[str] = []
    labels: dict[str, Annotated[str, _parsed(str)]] = {}
    taints: list[Annotated[Taint, _parsed(Taint.parse)]] = []
    workspace_paths: bool | None = None
    scratch: Annotated[str | None, _parsed(absolute_path)] = None

    def settings(self) -> Settings:
        simulated = self.simulated_gpus
        cards = None if simulated is None else tuple(each.kinds() for each in simulated for _ in range(each.count))
        return Settings(
            millicpus=self.cpus,
            memory=self.memory,
            simulated_cards=cards,
            max_processes=self.max_processes,
            outside_memory=self.outside_memory,
            ignore_processes=tuple(self.ignore_processes),
            labels=tuple(self.labels.items()),
            taints=tuple(self.taints),
            enabled=self.enabled,
            simulated_readings=self.simulated_readings,
            workspace_paths=self.workspace_paths,
            scratch=self.scratch,
        )


class Containers(_Section):
    """[containers]: Podman or Docker on this machine."""

    socket: Annotated[str | None, _parsed(lambda text: absolute_path(text.strip().removeprefix("unix://")))] = None
    cdi_folders: list[Annotated[str, _parsed(absolute_path)]] = list(ContainerSettings().cdi_folders)
    mounts: list[Annotated[Mount, _parsed(lambda text: Mount.parse(MountKind.PATH, text))]] = []
    trust_builds: bool = False  # has no effect, and is accepted so that an upgrade does not stop the server

    def settings(self) -> ContainerSettings:
        sockets = (self.socket,) if self.socket else usual_sockets(os.environ)
        return ContainerSettings(sockets, bool(self.socket), tuple(self.cdi_folders), tuple(self.mounts))


class Server(_Section):
    shared: bool = False
    listen: Annotated[tuple[str, int] | None, _parsed(_address)] = None
    public_url: Annotated[str | None, _parsed(_public_url)] = None
    grace: Annotated[int | None, _parsed(parse_span)] = None
    idle_exit: Annotated[int, _parsed(parse_span)] = 1800
    groups: list[str] = []
    half_life: Annotated[int, _parsed(parse_span), Field(gt=0)] = 7 * 86400
    drain_deadline: Annotated[int, _parsed(parse_span), Field(gt=0)] = ServerSettings.drain_deadline
    tls_certificate: str | None = None
    tls_key: str | None = None
    default_pool: str | None = None
    keep_logs: Annotated[int | None, _parsed(parse_span), Field(gt=0)] = None
    keep_environments: Annotated[int, _parsed(parse_span), Field(gt=0)] = ServerSettings.keep_environments
    database: SecretStr | None = None
    max_calls: int = Field(default=MAX_CALLS, ge=4)
    max_queued: int = Field(default=MAX_QUEUED, ge=1)

    def settings(self) -> ServerSettings:
        return ServerSettings(
            shared=self.shared,
            groups=self.groups,
            grace=self.grace,
            half_life=self.half_life,
            default_pool=self.default_pool,
            drain_deadline=self.drain_deadline,
            keep_logs=self.keep_logs,
            keep_environments=self.keep_environments,
            max_queued=self.max_queued,
        )


class Notifications(_Section):
    smtp: Annotated[tuple[str, int] | None, _parsed(lambda text: _address(text, "mail.example.org:587"))] = None
    sender: Annotated[str | None, _parsed(checked_email)] = None
    security: Literal["starttls", "tls", "none"] | None = None
    user: str | None = None
    password_file: str | None = None
    domain: Annotated[str | None, _parsed(_domain)] = None
    webhooks: list[Annotated[str, _parsed(checked_url)]] = []

    def model_post_init(self, _: object) -> None:
        for pair in (("smtp", "sender"), ("user", "password_file")):
            if len(self.model_fields_set.intersection(pair)) == 1:
                raise ValueError(f"give both {' and '.join(pair)}, or neither")

    def channels(self, home: Path) -> Channels:
        if not (self.smtp and self.sender):
            return Channels(None, tuple(self.webhooks))
        password = home / self.password_file if self.password_file else None
        security = self.security or ("tls" if self.smtp[1] == 465 else "starttls")
        relay = Relay(*self.smtp, self.sender, security, self.user, password, self.domain)
        return Channels(relay, tuple(self.webhooks))


class SignOn(_Section):
    issuer: Annotated[str, _parsed(_issuer)]
    client_id: str = Field(min_length=1)
    secret_file: str | None = None
    label: str = ""
    scopes: list[str] = ["email", "profile"]
    groups_claim: str = "groups"
    teams: dict[str, str] = {}
    trust_email: bool = False

    def provider(self, home: Path) -> Provider:
        secret = home / self.secret_file if self.secret_file else None
        scopes = tuple(dict.fromkeys(["openid", *self.scopes]))
        label = self.label or "single sign-on"
        return Provider(
            self.issuer, self.client_id, secret, label, scopes, self.groups_claim, self.teams, self.trust_email
        )


class Registry(_Section):
    """[registry]: where images that were built here are pushed for other pools."""

    address: Annotated[str, _parsed(site_address)]
    push_user: str | None = None
    push_password_file: str | None = None
    pull_user: str | None = None
    pull_password_file: str | None = None

    def model_post_init(self, _: object) -> None:
        for pair in (("push_user", "push_password_file"), ("pull_user", "pull_password_file")):
            if len(self.model_fields_set.intersection(pair)) == 1:
                raise ValueError(f"give both {' and '.join(pair)}, or neither")
        if self.pull_user and self.pull_user == self.push_user:
            raise ValueError("pull_user must not be push_user, since jobs can read its password")

    def site(self, home: Path) -> SiteRegistry:
        def account(user: str | None, password_file: str | None) -> SiteAccount | None:
            return SiteAccount(user, home / password_file) if user and password_file else None

        pusher = account(self.push_user, self.push_password_file)
        return SiteRegistry(self.address, pusher, account(self.pull_user, self.pull_password_file))


class Services(_Section):
    """[services]: the proxy in front of services and notebooks."""

    listen: Annotated[tuple[str, int] | None, _parsed(_address)] = None
    url: Annotated[tuple[str, str, int | None] | None, _parsed(_origin)] = None
    tls_certificate: str | None = None
    tls_key: str | None = None


class Config(_Section):
    """The whole file, with a field for each section."""

    local: Local = Local()
    services: Services = Services()
    server: Server = Server()
    containers: Containers = Containers()
    notifications: Notifications = Notifications()
    sign_on: SignOn | None = None
    registry: Registry | None = None

    def machine(self) -> Settings:
        """Return the settings of the local engine."""
        return replace(self.local.settings(), containers=self.containers.settings())

    def settings(self, home: Path) -> ServerSettings:
        provider = self.sign_on.provider(home) if self.sign_on else None
        channels, registry = self.notifications.channels(home), self.registry.site(home) if self.registry else None
        return replace(self.server.settings(), channels=channels, provider=provider, registry=registry)


PLACES: dict[str, type[BaseModel]] = {
    "[services]": Services,
    "[local]": Local,
    "[server]": Server,
    "[containers]": Containers,
    "simulated_gpus": SimulatedCard,
    "[notifications]": Notifications,
    "[sign_on]": SignOn,
    "[registry]": Registry,
}
