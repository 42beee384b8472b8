"""Checking a `schedule:`, and counting its runs as Prefect's server makes them."""

import asyncio
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from zoneinfo import available_timezones

from prefect.server.schemas.schedules import CronSchedule

from spotsweep.errors import BadInput
from spotsweep.spec.config import Schedule

EXAMPLE = "For 2 a.m. each day, write '0 2 * * *'."


def runs_in_a_month(wanted: Schedule) -> int:
    """In the busiest 31 days of the coming year."""
    if wanted.cron is None:
        raise BadInput("schedule.cron: is not set. For 2 a.m. each day, add the line schedule: {cron: '0 2 * * *'}")
    if len(wanted.cron.split()) != 5:
        raise BadInput(f"schedule.cron: needs five fields. {EXAMPLE}")
    if wanted.timezone not in available_timezones():
        raise BadInput(f"schedule.timezone: there is no {wanted.timezone}. Write Europe/Berlin, say.")
    # Prefect gives at most 1,000 times, so minutes, hours and days are counted apart.
    minute, hour, *days = wanted.cron.split()
    try:
        minutes, hours = (len(_times(cron, days=1)) for cron in (f"{minute} 0 * * *", f"0 {hour} * * *"))
        dates = [at.toordinal() for at in _times(f"0 12 {' '.join(days)}", days=397)]
    except ValueError:
        raise BadInput(f"schedule.cron: {wanted.cron!r} is not one that Prefect can fire. {EXAMPLE}") from None
    busiest = max((bisect_left(dates, date + 31) - index for index, date in enumerate(dates)), default=1)
    return busiest * hours * minutes


def _times(cron: str, days: int) -> list[datetime]:
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    return list(asyncio.run(CronSchedule(cron=cron).get_dates(start=today, end=today + timedelta(days, seconds=-1))))
