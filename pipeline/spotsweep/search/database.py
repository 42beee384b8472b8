"""The user's own database for Optuna, which can be away for a while."""

import random
import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import optuna

from spotsweep.errors import SweepError, explain, first_line
from spotsweep.passwords import without_password

OPENING_TRIES = 6
PATIENCE_SECONDS = 120  # Enough for a restart or a failover.
P = ParamSpec("P")
T = TypeVar("T")


def open_database(url: str) -> optuna.storages.RDBStorage:
    """Workers that start together race to create the tables, and the losers must try again."""
    for _ in range(OPENING_TRIES):
        try:
            # A worker is silent for whole trials, and connections that idle get dropped.
            return optuna.storages.RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
        except Exception as error:
            cause = explain(error)
            time.sleep(random.uniform(0.2, 1))
    raise SweepError(f"search.storage: cannot open {without_password(url)}: {cause}")


def patient(action: Callable[P, T]) -> Callable[P, T]:
    """Repeats an action while the database is away. Optuna itself never tries again."""

    @wraps(action)
    def repeat(*args: P.args, **kwargs: P.kwargs) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return action(*args, **kwargs)
            except optuna.exceptions.StorageInternalError as error:
                if time.monotonic() > deadline:
                    cause = first_line(error.__cause__ or error)
                    raise SweepError(f"search.storage: {cause}\nRun the same command again to resume.") from None
                time.sleep(1)

    return repeat
