"""Routes for a person's email and webhook notifications."""

from typing import Annotated

from pydantic import Field

from rota.model.notifications import Subscription
from rota.server.features.notifications.channels import masked
from rota.server.features.notifications.service import Notifications, SubscriptionChange
from rota.server.http.context import Body, Call, Line, Name
from rota.server.http.replies import Json
from rota.server.http.routing import api_router
from rota.wire.people import SubscriptionView

router = api_router("notifications")


class NotificationSettings(Body):
    """A change to notification settings. A field that is left out stays as it is, and "none" clears it."""

    user: Name | None = None
    email: Line | None = None
    webhook: Annotated[str | None, Field(max_length=1000)] = None
    events: Annotated[Line | None, Field(examples=["end,idle,credit"])] = None


@router.get("/notifications", response_model=SubscriptionView)
async def notifications(call: Call, user: Name | None = None) -> Json:
    return Json(subscription_view(call.core[Notifications].of(call.principal, user)))


@router.patch("/notifications", response_model=SubscriptionView)
async def change_notifications(call: Call, wanted: NotificationSettings) -> Json:
    change = SubscriptionChange(wanted.email, wanted.webhook, wanted.events)
    return Json(subscription_view(await call.core[Notifications].change(call.principal, wanted.user, change)))


@router.post("/notifications/test", response_model=list[str])
async def test_notifications(call: Call) -> Json:
    """Send the caller a test message, and return where it went."""
    return Json(await call.core[Notifications].test(call.principal))


def subscription_view(subscription: Subscription) -> SubscriptionView:
    webhook = subscription.webhook and masked(subscription.webhook)
    return {"email": subscription.email, "webhook": webhook, "events": list(subscription.events)}
