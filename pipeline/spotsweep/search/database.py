"""The user's own database for Optuna, which may be unreachable for a while."""

from typing import NoReturn

import optuna
import tenacity

from spotsweep.errors import SweepError, explain, first_line
from spotsweep.formatting import without_password

OPEN_ATTEMPTS = 6
OUTAGE_SECONDS = 120  # Enough for a restart or a failover.


def open_database(url: str) -> optuna.storages.RDBStorage:
    """Open the database, with retries: workers that start together race to create the tables, and the losers fail."""
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(OPEN_ATTEMPTS), wait=tenacity.wait_random(0.2, 1), reraise=True
    )
    try:
        # A worker is silent for whole trials, and connections that idle get dropped.
        return retrying(optuna.storages.RDBStorage, url, engine_kwargs={"pool_pre_ping": True})
    except Exception as error:
        raise SweepError(f"search.storage: cannot open {without_password(url)}: {explain(error)}") from None


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    error = state.outcome.exception() if state.outcome else None
    assert error
    cause = first_line(error.__cause__ or error)
    raise SweepError(f"search.storage: {cause}\nRun the same command again to resume.")


# Optuna itself never tries again.
retry_during_outage = tenacity.retry(
    retry=tenacity.retry_if_exception_type(optuna.exceptions.StorageInternalError),
    stop=tenacity.stop_after_delay(OUTAGE_SECONDS),
    wait=tenacity.wait_fixed(1),
    retry_error_callback=_give_up,
)
