"""Buckets: places in an object store that an admin has named, who may use them, and their credentials."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from rota.model.errors import BadInput, quoted
from rota.model.people import Person

VARIABLE_PREFIX = "ROTA_BUCKET_"
OWN_STORES = ("workspace", "team")  # which `rota cp` names as it does buckets


class Provider(StrEnum):
    """The kinds of object store. Each value is the scheme of its URLs."""

    S3 = "s3"
    GCS = "gs"
    AZURE = "az"


# The sets of credentials that each takes. An empty one reads a public bucket.
_CREDENTIALS: Mapping[Provider, tuple[set[str], ...]] = {
    Provider.S3: (
        {"access_key_id", "secret_access_key"},
        {"access_key_id", "secret_access_key", "session_token"},
        set(),
    ),
    Provider.GCS: ({"service_account_credentials"}, set()),
    Provider.AZURE: ({"account", "key"}, {"sas_url"}),
}
# Each credential by rclone's name, and then as the providers' own tools and files spell it, in capitals with _.
SPELLINGS = {
    Provider.S3: {
        "access_key_id": ("AWS_ACCESS_KEY_ID", "ACCESS_KEY_ID", "ACCESSKEYID", "ACCESSKEY"),
        "secret_access_key": ("AWS_SECRET_ACCESS_KEY", "SECRET_ACCESS_KEY", "SECRETACCESSKEY", "SECRETKEY"),
        "session_token": ("AWS_SESSION_TOKEN", "SESSION_TOKEN", "SESSIONTOKEN"),
    },
    Provider.AZURE: {
        "account": ("AZURE_STORAGE_ACCOUNT", "ACCOUNT", "ACCOUNTNAME"),
        "key": ("AZURE_STORAGE_KEY", "KEY", "ACCOUNTKEY"),
        "sas_url": ("AZURE_STORAGE_SAS_URL", "SAS_URL"),
    },
}
_SCHEMES = {"gcs": "gs", "azure": "az"}
_LONGEST_PATH = 1024  # in bytes, which is S3's limit
_ADDRESS = ("endpoint", "region")
OPTIONS = (*_ADDRESS, "teams", "users", "read_only", "copied", "key_exposed")  # kept unless they are given again


@dataclass(frozen=True, slots=True)
class Location:
    provider: Provider
    bucket: str  # as the provider names it; in Azure, a container
    prefix: str = ""  # with no slash at either end
    endpoint: str | None = None
    region: str | None = None

    @classmethod
    def parse(cls, url: str, endpoint: str | None = None, region: str | None = None) -> "Location":
        match = re.fullmatch(r"([A-Za-z0-9]+)://([A-Za-z0-9][\w.-]{1,221})(/.*)?", url.strip(), re.ASCII)
        if not match or (scheme := _SCHEMES.get(match[1].lower(), match[1].lower())) not in list(Provider):
            raise BadInput(
                "That is not a bucket's URL. Write it like s3://BUCKET/PREFIX, gs://BUCKET or az://CONTAINER, "
                "and give another host with --endpoint."
            )
        if endpoint and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint.strip(), re.ASCII):
            raise BadInput("--endpoint is not an address. Write it like https://minio.example.org:9000.")
        if region and not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", region):
            raise BadInput(f"--region: {quoted(region)} is not a region's name.")
        endpoint = endpoint.strip().rstrip("/") if endpoint else None
        return cls(Provider(scheme), match[2], inner_path(match[3] or ""), endpoint, region or None)

    def path(self, inner: str = "") -> str:
        """Return the path from the bucket's own name, through the prefix, to `inner`."""
        return "/".join(filter(None, (self.bucket, self.prefix, inner_path(inner))))

    @property
    def url(self) -> str:
        end = "/" if self.prefix[-1:].isspace() else ""  # or `parse` would strip the space
        return f"{self.provider}://{self.path()}{end}"


@dataclass(frozen=True, slots=True)
class Bucket:
    name: str
    location: Location
    sealed: str  # its credentials, encrypted
    teams: tuple[str, ...] = ()  # with neither teams nor users, it is open to everyone
    users: tuple[str, ...] = ()
    read_only: bool = False
    copied: bool = False  # it is copied in and out, even where it could be mounted
    key_exposed: bool = False  # it may go to pools where a run's owner can get at it

    def open_to(self, person: Person) -> bool:
        return not (self.teams or self.users) or person.name in self.users or bool(set(person.teams) & set(self.teams))

    def keeping(self, old: "Bucket", names: Collection[str]) -> "Bucket":
        """Return it with those OPTIONS of the bucket that it replaces. Another provider's address is not kept."""
        same = self.location.provider is old.location.provider
        address = {name: getattr(old.location, name) for name in _ADDRESS if name in names and same}
        others = {name: getattr(old, name) for name in names if name not in _ADDRESS}
        new = replace(self, location=replace(self.location, **address), **others)
        if (old.teams or old.users) and not (new.teams or new.users) and {"teams", "users"} & set(names):
            raise BadInput(f"That would open bucket {self.name} to everyone. If you mean that, use --everyone.")
        return new


def checked_bucket_name(text: str) -> str:
    """Validate a bucket's name. It needs two characters, since one letter would be taken for a drive on Windows."""
    if not re.fullmatch(r"[a-z][a-z0-9-]{1,62}", text):
        raise BadInput(f"{quoted(text)} cannot be a bucket's name. Use 2 to 63 small letters, digits and -.")
    if text in OWN_STORES:
        raise BadInput(f"A bucket cannot be called {text}, which `rota cp` takes for a workspace.")
    return text


def variable_for(name: str) -> str:
    """Return the name of the variable that tells a job where a bucket is."""
    return VARIABLE_PREFIX + name.upper().replace("-", "_")


def checked_credentials(provider: Provider, given: Mapping[str, str]) -> dict[str, str]:
    """Validate credentials, and return each as one line. No error repeats a value."""
    if set(given) not in _CREDENTIALS[provider]:
        accepted = "; or ".join(", ".join(sorted(names)) for names in _CREDENTIALS[provider] if names)
        found = ", ".join(sorted(given))[:200] or "none"
        raise BadInput(f"Of its credentials, these were given: {found}.\nFor {provider}:// they must be: {accepted}.")
    credentials = {name: value.strip() for name, value in given.items()}
    for name, value in credentials.items():
        if name == "service_account_credentials":
            credentials[name] = _service_account(value)
        elif not re.fullmatch(r"[!#-_a-~]{1,8192}", value):
            raise BadInput(f"The {name} is empty, too long, or holds a space, a quote or a character beyond ASCII.")
    return credentials


def _service_account(text: str) -> str:
    try:
        account = json.loads(text)
        if account["type"] == "service_account" and account["private_key"] and account["client_email"]:
            return json.dumps(account, separators=(",", ":"))
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise BadInput("That is not a service account's key. Give the JSON file that Google Cloud made for it.")


def inner_path(text: str) -> str:
    """Validate a path inside a store, and return it with no slash at either end. The store's top is empty."""
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise BadInput(f"{quoted(text)} has .. in it. Name the path from the top of its store.")
    if re.search("[\0-\x1f\x7f\ud800-\udfff]", text):
        raise BadInput(f"{quoted(text)} has a control character in it, or is not UTF-8.")
    if len(text.encode()) > _LONGEST_PATH:
        raise BadInput(f"{quoted(text)} is longer than the limit of {_LONGEST_PATH:,} bytes.")
    return "/".join(parts)


def credentials_in(provider: Provider, text: str, source: str) -> dict[str, str]:
    """Extract a bucket's credentials from whatever file its provider gave. `source` names the file in errors."""
    if provider is Provider.GCS:
        return {"service_account_credentials": text}
    names = {spelling: name for name, spellings in SPELLINGS[provider].items() for spelling in spellings}
    found: dict[str, str] = {}
    for key, value in _pairs(text):
        name = names.get(re.sub(r"\s+", "_", key.strip().upper()))
        if name and value.strip() and found.setdefault(name, value.strip()) != value.strip():
            raise BadInput(f"{source} has more than one {name}. Give a file with only this bucket's.")
    if not found:
        usual = next(iter(names))
        raise BadInput(f"{source} has no credentials for {provider}://. It needs lines like {usual}=VALUE.")
    return found


def _pairs(text: str) -> Iterable[tuple[str, str]]:
    """Return the keys and values in JSON, a console's CSV, a connection string, or a profile's or .env file's lines."""
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith(("#", ";", "```"))]
    string = r'("(?:[^"\\\0-\37]|\\["\\/]|\\u[0-9a-fA-F]{4})*")'
    if members := re.findall(rf"{string}\s*:\s*{string}", "\n".join(lines)):
        return [(json.loads(key), json.loads(value)) for key, value in members]
    for at, line in enumerate(lines):
        if separator := re.match("(?i)[^=]*?access.?key[^=]*?([,;\t])", line):
            header, *rows = csv.reader(lines[at:], delimiter=separator[1], skipinitialspace=True)
            return [pair for row in rows for pair in zip(header, row, strict=False)]
    setting = r"(?:^|;)\s*(?:(?:export|set)\s+|\$[Ee]nv:)?(\w+)\s*[=:]\s*[\"'“‘]?([^\s;\"'”’]*)"  # noqa: RUF001
    return [pair for line in lines for pair in re.findall(setting, line)]
