"""Posting a run's outcome to a webhook. Its URL is a secret, and is never printed."""

import json
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from spotsweep.errors import explain
from spotsweep.state.result import SweepResult
from spotsweep_flows.access.lock import Refused
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.ui.console import warn
from spotsweep_flows.ui.display import summary

FIELDS = {"status", "best", "cloud", "mlflow"}  # The fields of result.json that are posted.


@contextmanager
def notifying(inputs: Inputs) -> Iterator[Callable[[SweepResult], None]]:
    """Yield a function that posts a result. If the block raises, the failure or cancellation is posted instead."""
    name = inputs.config.name
    variable = inputs.config.notify.webhook_env
    url = inputs.webhook_url

    def post(text: str, **fields: Any) -> None:
        if not url:
            return
        # Slack and its like read `text`, in which < and & are markup.
        body = {"text": text.replace("&", "&amp;").replace("<", "&lt;"), "name": name, **fields}
        try:
            request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=10).close()
        except Exception as error:
            cause = getattr(error, "code", type(error).__name__)
            warn(f"The webhook in {variable} could not be called: {cause}.")

    def post_result(result: SweepResult) -> None:
        post(summary(name, result), **result.model_dump(mode="json", include=FIELDS))

    try:
        yield post_result
    except Refused:
        raise
    except Exception as error:
        post(f"The sweep {name} has failed: {explain(error)}", status="failed")
        raise
    except BaseException:  # An early cancel, Ctrl-C, a shutdown, or Prefect ending a scheduled run.
        post(f"The sweep {name} was cancelled.", status="cancelled")
        raise
