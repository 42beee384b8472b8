"""The entry point that a schedule's Prefect deployment stores. Moving or renaming it would stop those schedules."""

from spotsweep_flows.scheduling.scheduled_run import scheduled_run as firing

__all__ = ["firing"]
