"""Replies about users, teams, projects, tokens and notification settings."""

from rota.model.notifications import Event
from rota.model.people import Membership
from rota.wire.common import Timestamp, TypedDict


class UserView(TypedDict):
    name: str
    account: str | None
    uid: int | None
    admin: bool
    teams: list[str]
    weight: float
    priority: int
    membership: Membership
    sign_in: str | None


class AddedUserView(UserView):
    note: str  # that they have no Unix account, or that an earlier user had the name


class ProjectView(TypedDict):
    name: str
    team: str | None


class TeamView(TypedDict):
    name: str
    members: list[str]
    aliases: list[str]
    weight: float
    priority: int


class TokenView(TypedDict):
    id: str
    user: str
    name: str
    created_at: Timestamp
    expires_at: Timestamp
    expired: bool


class NewTokenView(TokenView):
    token: str


class LinkView(TypedDict):
    """A link that signs a browser in to the console."""

    url: str
    expires_at: Timestamp


class SubscriptionView(TypedDict):
    email: str | None
    webhook: str | None  # only its host
    events: list[Event]
