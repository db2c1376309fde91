"""Writes the SDK's classes in `rota.client.values` from the shapes in `rota.wire`.

Run it after changing a shape: python -m tests.client.generate_values
"""

from pathlib import Path
from types import NoneType, UnionType
from typing import NotRequired, Union, get_args, get_origin

from rota.client import values
from rota.wire import output, pools, quotas, runs, server, storage
from rota.wire.common import Timestamp

# The shapes that `Client` returns. Those that they contain are found from their fields.
RETURNED = (
    runs.RunView,
    output.ArtifactView,
    output.SampleView,
    pools.NodeView,
    quotas.LimitView,
    quotas.CreditsView,
    quotas.UsageView,
    server.CheckView,
    storage.VolumeView,
    storage.StorageView,
    storage.BucketView,
    storage.EntryView,
    storage.RegistryLoginView,
    storage.SecretView,
    storage.ImageView,
)
LEFT_AS_DICTS = (runs.SlurmView,)
PATH = Path(values.__file__)
MARKER = "# The rest is generated from rota.wire by `python -m tests.client.generate_values`. Do not edit it.\n"


def generated():
    """Return the text that values.py should have."""
    classes = {}
    for shape in RETURNED:
        _annotation(shape, classes)
    return "\n\n".join([PATH.read_text().partition(MARKER)[0] + MARKER, *classes.values()])


def _annotation(kind, classes):
    """Return the SDK's annotation for a type of rota.wire, and add the classes that it needs to `classes`."""
    if kind == Timestamp:
        return "datetime"
    if kind in LEFT_AS_DICTS:
        return "dict[str, Any]"
    origin, arguments = get_origin(kind), [_annotation(each, classes) for each in get_args(kind)]
    if origin in (Union, UnionType, NotRequired):
        return " | ".join(arguments)
    if origin:
        return f"{origin.__name__}[{', '.join(arguments)}]"
    if not issubclass(kind, dict):
        return "None" if kind is NoneType else kind.__name__
    name = kind.__name__.removesuffix("View")
    fields = "".join(f"    {field}: {_annotation(each, classes)}\n" for field, each in kind.__annotations__.items())
    classes[name] = f"@dataclass(frozen=True)\nclass {name}(_Value):\n{fields}"
    return name


if __name__ == "__main__":
    PATH.write_text(generated())
