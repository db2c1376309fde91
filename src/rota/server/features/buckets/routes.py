"""Routes for buckets. No reply contains credentials."""

from typing import Annotated, Literal

from pydantic import Field

from rota.model.storage.buckets import OPTIONS, Bucket, Location
from rota.server.features.buckets.service import Buckets
from rota.server.http.context import Body, Call, Line, Name
from rota.server.http.replies import Json
from rota.server.http.routing import api_router
from rota.wire.storage import BucketView

router = api_router("buckets")


class NewBucket(Body):
    name: Name
    url: Annotated[str, Field(max_length=2000, examples=["s3://lab-data/images"])]
    endpoint: Annotated[Line | Literal[""] | None, Field(description="An empty one is the provider's own.")] = None
    region: Line | Literal[""] | None = None
    credentials: dict[Line, str] = Field({}, max_length=10, repr=False, description="By rclone's names.")
    teams: list[Name] = Field([], max_length=100)
    users: list[Name] = Field([], max_length=100)
    read_only: bool = False
    copied: Annotated[bool, Field(description="Copied in and out, even where it could be mounted.")] = False
    key_exposed: Annotated[bool, Field(description="For pools where a run's owner can get at its key too.")] = False
    replace: Annotated[
        bool, Field(description="Change the bucket of this name. Each field that is left out stays.")
    ] = False
    check: Annotated[bool, Field(description="Test the credentials against the store first.")] = True

    def read(self) -> Bucket:
        location = Location.parse(self.url, self.endpoint, self.region)
        flags = self.read_only, self.copied, self.key_exposed
        return Bucket(self.name, location, "", tuple(self.teams), tuple(self.users), *flags)

    def left_out(self) -> list[str]:
        """Return the options that the request does not set, which a replaced bucket keeps."""
        return [name for name in OPTIONS if name not in self.model_fields_set or getattr(self, name) is None]


@router.get("/buckets", response_model=list[BucketView])
async def list_buckets(call: Call) -> Json:
    """List the buckets that the caller may use, or all for an admin."""
    return Json([_view(bucket) for bucket in call.core[Buckets].listed(call.principal)])


@router.post("/buckets", status_code=201, response_model=BucketView)
async def add_bucket(call: Call, new: NewBucket) -> Json:
    bucket = await call.core[Buckets].add(
        call.principal, new.read(), new.credentials, anew=new.replace, check=new.check, keep=new.left_out()
    )
    return Json(_view(bucket), 201)


@router.delete("/buckets/{name}", status_code=204)
async def remove_bucket(call: Call, name: str, confirmed: bool = False) -> None:
    """Remove a bucket from Rota, and leave its objects. One that a workflow or a service names needs `confirmed`."""
    await call.core[Buckets].remove(call.principal, name, confirmed)


def _view(bucket: Bucket) -> BucketView:
    return {
        "name": bucket.name,
        "url": bucket.location.url,
        "endpoint": bucket.location.endpoint,
        "region": bucket.location.region,
        "teams": list(bucket.teams),
        "users": list(bucket.users),
        "read_only": bucket.read_only,
        "copied": bucket.copied,
        "key_exposed": bucket.key_exposed,
    }
