"""Checking a `schedule:`, and counting its runs as Prefect's server makes them."""

import asyncio
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from zoneinfo import available_timezones

from prefect.server.schemas.schedules import CronSchedule

from spotsweep.errors import BadInput
from spotsweep.spec.config import Schedule

EXAMPLE = "For 2 a.m. each day, write '0 2 * * *'."


def runs_in_a_month(schedule: Schedule) -> int:
    """Check the schedule, and count its runs in the busiest 31 days of the coming year."""
    if schedule.cron is None:
        raise BadInput("schedule.cron: is not set. For 2 a.m. each day, add the line schedule: {cron: '0 2 * * *'}")
    if len(schedule.cron.split()) != 5:
        raise BadInput(f"schedule.cron: {schedule.cron!r} must have five fields. {EXAMPLE}")
    if schedule.timezone not in available_timezones():
        raise BadInput(f"schedule.timezone: there is no {schedule.timezone}. Write Europe/Berlin, say.")
    # Prefect gives at most 1,000 times, so minutes, hours and days are counted separately.
    minute, hour, *day_fields = schedule.cron.split()
    try:
        runs_per_hour = len(_times(f"{minute} 0 * * *", days=1))
        hours_per_day = len(_times(f"0 {hour} * * *", days=1))
        dates = [noon.toordinal() for noon in _times(f"0 12 {' '.join(day_fields)}", days=397)]
    except ValueError:
        raise BadInput(f"schedule.cron: Prefect cannot schedule {schedule.cron!r}. {EXAMPLE}") from None
    days_per_month = max((bisect_left(dates, date + 31) - index for index, date in enumerate(dates)), default=1)
    return days_per_month * hours_per_day * runs_per_hour


def _times(cron: str, days: int) -> list[datetime]:
    """Return the times that match `cron` in so many days, counted from the start of today."""
    start = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    end = start + timedelta(days, seconds=-1)
    return list(asyncio.run(CronSchedule(cron=cron).get_dates(start=start, end=end)))
