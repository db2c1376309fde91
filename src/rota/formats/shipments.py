"""What a submission says of shipping its folder."""

from dataclasses import replace

from pydantic import BaseModel, ConfigDict, Field

from rota.formats.environments import check_strings
from rota.model.errors import BadInput
from rota.model.requests import Request, Shipment

DIGEST = r"^[0-9a-f]{64}$"


class Shipping(BaseModel):
    """With this, the job gets none of the submitter's environment."""

    model_config = ConfigDict(extra="forbid")

    folder: str = Field(description="As its own machine names it. Empty sends none, and the job starts at home.")
    host: str | None = Field(None, min_length=1, max_length=255, description="That machine, if not the server's.")
    parcel: str | None = Field(None, pattern=DIGEST, description="The SHA-256 of the folder's archive.")


def with_shipment(request: Request, given: Shipping) -> Request:
    check_strings("The folder", [given.folder])
    if given.host and request.folder:  # it names one on the server's machine instead
        return replace(request, submitted_in="")
    if not given.folder:
        return replace(request, folder="", submitted_in="")
    if not given.host and request.folder != given.folder:
        raise BadInput("A shipped job starts in the folder that was shipped. Leave out --chdir, and submit from there.")
    if files := request.redirects:
        stdout, stderr, stdin = (
            path and inside(given.folder, path) for path in (files.stdout, files.stderr, files.stdin)
        )
        request = replace(request, redirects=replace(files, stdout=stdout or files.stdout, stderr=stderr, stdin=stdin))
    return replace(request, shipment=Shipment(given.folder, given.host, given.parcel))


def inside(folder: str, path: str) -> str:
    """A path that is in a shipped folder, as the job must name it. Any other stays as it is."""
    if not folder.startswith("/"):  # from Windows
        folder, path = folder.replace("\\", "/"), path.replace("\\", "/")
    return f".{path.removeprefix(folder)}" if folder and f"{path}/".startswith(f"{folder}/") else path
