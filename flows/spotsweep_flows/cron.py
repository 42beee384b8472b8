"""Checking a `schedule:`, and counting its firings."""

from datetime import datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from spotsweep.errors import BadInput
from spotsweep.spec.config import Schedule

EXAMPLE = "For 2 a.m. each day, write '0 2 * * *'."


def firings_in_a_month(wanted: Schedule) -> int:
    """In the busiest 31 days of the coming year."""
    if wanted.cron is None or len(wanted.cron.split()) != 5:
        raise BadInput(f"schedule.cron: needs five fields. {EXAMPLE}")
    try:
        now = datetime.now(ZoneInfo(wanted.timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise BadInput(f"schedule.timezone: there is no {wanted.timezone}. Write Europe/Berlin, say.") from None
    try:
        # Every day that fires has the same times, so the days and one day's times are counted apart.
        minute, hour, *days = wanted.cron.split()
        times = CronSim(f"{minute} {hour} * * *", now)
        dates = list(takewhile(lambda at: at < now + timedelta(397), CronSim(" ".join(["0", "12", *days]), now)))
    except CronSimError as error:
        raise BadInput(f"schedule.cron: {error}. {EXAMPLE}") from None
    busiest = max((sum(timedelta() <= other - date < timedelta(30.5) for other in dates) for date in dates), default=1)
    return busiest * len(times.minutes) * len(times.hours)
