"""Where Optuna keeps a sweep's studies: the journal in the sweep folder, or the user's database."""

import random
import time

import optuna

from spotsweep.errors import SweepError, explain
from spotsweep.passwords import without_password
from spotsweep.search.journal import Journal
from spotsweep.search.strategy import Strategy
from spotsweep.sweep import Sweep

TRIES = 6


def open_strategy(sweep: Sweep, database_url: str | None) -> Strategy:
    if database_url:
        return Strategy(sweep.spec, _open_database(database_url), f"spotsweep-{sweep.header.id}")
    journal = Journal(sweep.store)
    # Hyperband hashes the study's name, so it is the same in every sweep.
    return Strategy(sweep.spec, optuna.storages.JournalStorage(journal), "sweep", journal.catch_up)


def _open_database(url: str) -> optuna.storages.RDBStorage:
    """Workers that start together race to create the tables, and the losers must try again."""
    for tries_left in reversed(range(TRIES)):
        try:
            # A worker is silent for whole trials, and connections that idle get dropped.
            return optuna.storages.RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
        except Exception as error:
            if not tries_left or isinstance(error, ImportError):
                raise SweepError(f"search.storage: cannot open {without_password(url)}: {explain(error)}") from None
            time.sleep(random.uniform(0.2, 1))
    raise AssertionError
