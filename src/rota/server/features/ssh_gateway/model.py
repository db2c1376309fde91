"""SSH public keys, and a parser for them as people paste them."""

import binascii
import hashlib
import re
import struct
from base64 import b64decode, b64encode
from dataclasses import dataclass

from rota.model.errors import BadInput
from rota.server.core.store.records import setting

MAX_KEYS_TEXT = 1 << 18

# How many fields follow the name of the algorithm.
_FIELDS = {
    "ssh-ed25519": 1,
    "ssh-rsa": 2,
    **{f"ecdsa-sha2-nistp{bits}": 2 for bits in (256, 384, 521)},
    "sk-ssh-ed25519@openssh.com": 2,
    "sk-ecdsa-sha2-nistp256@openssh.com": 3,
}
_LEAST_RSA_BITS = 2048
_LINE = re.compile(r"((?:ssh|ecdsa|sk)-[\w@.-]{1,60})\s+([A-Za-z0-9+/]+=*)(?:\s+(.*))?")
_LENGTH = struct.Struct("!I")


@setting("ssh key", key="id")
@dataclass(frozen=True, slots=True)
class SshKey:
    person: int
    algorithm: str
    content: str  # in base64
    label: str
    added_at: float

    @property
    def fingerprint(self) -> str:
        """The key's fingerprint, as `ssh-keygen -l` prints it."""
        return f"SHA256:{b64encode(hashlib.sha256(b64decode(self.content)).digest()).decode().rstrip('=')}"

    @property
    def id(self) -> str:
        return f"{self.person} {self.fingerprint}"


def parse_keys(text: str, person: int, now: float) -> list[SshKey]:
    """Parse public keys, one on each line as in a .pub file."""
    keys = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text.replace("\ufeff", "")), 1):
        if (line := line.strip()) and not line.startswith("#"):
            if not (match := _LINE.fullmatch(line)):
                raise BadInput(f"Line {number} is not a public key. {_advice(line)}")
            label = " ".join("".join(char if char.isprintable() else " " for char in match[3] or "").split())
            keys.append(SshKey(person, match[1], _checked(match[1], match[2], number), label[:200], now))
    if not keys:
        raise BadInput("There is no key in it. Give a public key, such as ~/.ssh/id_ed25519.pub.")
    return keys


def _advice(line: str) -> str:
    """Return a hint for a line that is not a public key. It never repeats the line, which may be secret."""
    if "BEGIN SSH2" in line:
        return "Convert it with `ssh-keygen -i -f FILE`."
    if _LINE.search(line):
        return "Something comes before the key, and the gateway heeds no options."
    return "One is a single line that starts like `ssh-ed25519 AAAA`, in a file that ends in .pub."


def _checked(algorithm: str, content: str, line: int) -> str:
    if algorithm not in _FIELDS:
        raise BadInput(f"Line {line}: Rota takes no {algorithm[:60]} keys. Make one with `ssh-keygen -t ed25519`.")
    try:
        fields = _split(data := b64decode(content.rstrip("=") + "=="))
    except (binascii.Error, struct.error):
        fields = []
    if len(fields) != _FIELDS[algorithm] + 1 or fields[0] != algorithm.encode():
        raise BadInput(f"Line {line}: the key is cut short or damaged. Copy all of it, as one line.")
    if algorithm == "ssh-rsa" and int.from_bytes(fields[2], "big").bit_length() < _LEAST_RSA_BITS:
        raise BadInput(f"Line {line}: an RSA key needs {_LEAST_RSA_BITS} bits. Make one with `ssh-keygen -t ed25519`.")
    return b64encode(data).decode()


def _split(data: bytes) -> list[bytes]:
    """Split a key in SSH's wire format into its fields. Return none if their lengths do not add up."""
    fields, at = [], 0
    while at < len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        fields.append(data[start:at])
    return fields if at == len(data) else []
