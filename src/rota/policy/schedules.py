"""When a schedule fires. Clock changes are met as Debian's cron meets them."""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim

from rota.model.workflows import Schedule


def next_time(schedule: Schedule, after: float) -> float | None:
    """None if it never comes again."""
    times = (each.timestamp() for each in CronSim(schedule.cron, _local(schedule, after)))
    # In the second pass of an hour that is repeated, the library offers times of the first.
    return next((time for time in times if time > after), None)


def format_time(schedule: Schedule, time: float) -> str:
    return f"{_local(schedule, time):%Y-%m-%d %H:%M %Z}"


def _local(schedule: Schedule, time: float) -> datetime:
    return datetime.fromtimestamp(time, ZoneInfo(schedule.timezone))
