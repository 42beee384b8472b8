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

FIELDS = {"status", "best", "cloud", "mlflow"}  # Of result.json.


@contextmanager
def notifying(inputs: Inputs) -> Iterator[Callable[[SweepResult], None]]:
    """Posts a failure by itself. Call what it yields with any other result."""
    name, variable, url = inputs.config.name, inputs.config.notify.webhook_env, inputs.webhook_url

    def post(text: str, **fields: Any) -> None:
        # Slack and its like read `text`, in which < and & are markup.
        body = {"text": text.replace("&", "&amp;").replace("<", "&lt;"), "name": name, **fields}
        try:
            if url:
                request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
                urllib.request.urlopen(request, timeout=10).close()
        except Exception as error:
            warn(f"The webhook in {variable} could not be called: {getattr(error, 'code', type(error).__name__)}.")

    try:
        yield lambda result: post(summary(name, result), **result.model_dump(mode="json", include=FIELDS))
    except Refused:
        raise
    except Exception as error:
        post(f"The sweep {name} has failed: {explain(error)}", status="failed")
        raise
    except BaseException:  # An early cancel, Ctrl-C, a shutdown, or Prefect ending a scheduled run.
        post(f"The sweep {name} was cancelled.", status="cancelled")
        raise
