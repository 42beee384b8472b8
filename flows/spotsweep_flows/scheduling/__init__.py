"""Running a sweep on a cron schedule, as a Prefect deployment."""
