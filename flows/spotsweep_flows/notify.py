"""Posting a run's outcome to a webhook. Its URL is a secret, and is never printed."""

import json
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from spotsweep.errors import BadInput, explain
from spotsweep.wording import describe
from spotsweep_flows.display import cloud_line, test_line, warn
from spotsweep_flows.inputs import Inputs

ENDINGS = {
    "finished": "has finished",
    "budget": "was stopped by its budget",
    "cancelled": "was cancelled",
    "failed": "has failed",
}


def summary(name: str, result: dict[str, Any]) -> str:
    lines, best = [f"The sweep {name} {ENDINGS[result['status']]}."], result["best"] or {}
    lines += [f"Best: trial {best['number']}. {describe(best['params'])}".strip()] if best else []
    lines += [test_line(result)] if "test" in best else []
    lines += [cloud_line(result["cloud"])] if result["cloud"] else []
    return "\n".join(lines)


@contextmanager
def notifying(inputs: Inputs) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Posts a failure by itself. Call what it yields with any other result."""
    name, variable = inputs.config.name, inputs.config.notify.webhook_env
    url = variable and inputs.variable("notify.webhook_env", variable)
    if url and not url.startswith(("https://", "http://")):
        raise BadInput(f"{inputs.path}: notify.webhook_env: {variable} must hold an https:// URL.")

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
        yield lambda result: post(
            summary(name, result), **{key: result[key] for key in ("status", "best", "cloud", "mlflow")}
        )
    except Exception as error:
        post(f"The sweep {name} {ENDINGS['failed']}: {explain(error)}", status="failed")
        raise
