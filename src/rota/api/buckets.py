"""Routes about buckets. None answers with credentials."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field
from typing_extensions import TypedDict

from rota.api.bodies import Body, Line, Name
from rota.api.context import Call, Json
from rota.api.routing import LazyRoute
from rota.model.buckets import Bucket, Location

router = APIRouter(tags=["buckets"], route_class=LazyRoute)


class NewBucket(Body):
    name: Name
    url: Annotated[str, Field(max_length=2000, examples=["s3://lab-data/images"])]
    endpoint: Line | None = None
    region: Line | None = None
    credentials: dict[Line, str] = Field({}, max_length=10, repr=False, description="By rclone's names.")
    teams: list[Name] = Field([], max_length=100)
    users: list[Name] = Field([], max_length=100)
    read_only: bool = False
    copied: Annotated[bool, Field(description="Copied in and out, even where it could be mounted.")] = False
    key_exposed: Annotated[bool, Field(description="For pools where a run's owner can get at its key too.")] = False
    replace: bool = False
    check: Annotated[bool, Field(description="The store must take the credentials first.")] = True

    def read(self) -> Bucket:
        location = Location.parse(self.url, self.endpoint, self.region)
        ways = self.read_only, self.copied, self.key_exposed
        return Bucket(self.name, location, "", tuple(self.teams), tuple(self.users), *ways)


class BucketView(TypedDict):
    name: str
    url: str
    endpoint: str | None
    region: str | None
    teams: list[str]
    users: list[str]
    read_only: bool
    copied: bool
    key_exposed: bool


@router.get("/buckets", response_model=list[BucketView])
async def list_buckets(call: Call) -> Json:
    """Those that the caller may use, or all for an admin."""
    return Json([_view(bucket) for bucket in call.control.buckets.listed(call.principal)])


@router.post("/buckets", status_code=201, response_model=BucketView)
async def add_bucket(call: Call, new: NewBucket) -> Json:
    bucket = new.read()
    added = await call.control.buckets.add(call.principal, bucket, new.credentials, anew=new.replace, check=new.check)
    return Json(_view(added), 201)


@router.delete("/buckets/{name}", status_code=204)
async def remove_bucket(call: Call, name: str) -> None:
    """What is in the store stays."""
    await call.control.buckets.remove(call.principal, name)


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
