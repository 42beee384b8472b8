"""The `spotsweep` command."""

import gc
import os
import signal
import sys
import traceback

from cyclopts import App, CycloptsError, Parameter

from spotsweep import __version__
from spotsweep.errors import BadInput, SweepError, explain

app = App(
    name="spotsweep",
    help="Find the best way to train an image classifier, on this computer or on EC2 spot GPUs.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)

# Each command's function, as module:name under `commands`, and its help text.
# A module is imported only when its command is called, so that `--help` comes back at once.
COMMANDS = {
    "init": ("init:init", "Inspect the data, and write a sweep file that suits it."),
    "check": ("check:check", "Check the sweep file and its data; for AWS also the login, stack, quota and cost."),
    "audit": ("audit:audit", "List the labels that are likely to be wrong, with a page of their images."),
    "run": ("run:run", "Run a sweep, or resume it."),
    "status": ("watching:status", "Show a sweep's leaderboard and spend."),
    "predict": ("predict:predict", "Classify image files, or folders of them, and write the labels as CSV."),
    "evaluate": ("evaluate:evaluate", "Score a sweep's model on labelled images."),
    "compare": ("evaluate:compare", "Test whether one sweep's model is better than another's."),
    "ui": ("ui:ui", "Serve the MLflow UI, to this computer only."),
    "report": ("report:report", "Build a sweep's report again."),
    "logs": ("watching:logs", "Print the logs of a sweep's workers."),
    "list": ("watching:list_sweeps", "List the sweeps under runs/, or with --on aws those of a stack."),
    "cancel": ("cancel:cancel", "Stop a sweep, whoever started it, and terminate its instances."),
    "schedule": ("schedule:schedule", "Run a sweep at the times in its `schedule:`."),
    "deploy": ("stacks:deploy", "Create or update the AWS stack. What you leave out stays as it is."),
    "push": ("stacks:push", "Build and push the worker's image now, rather than at the first run."),
    "reap": ("stacks:reap", "Remove the instances, volumes and schedules that are past their deadlines."),
    "destroy": ("stacks:destroy", "Remove the AWS stack. Its bucket and key are kept."),
}
for position, (name, (function, help_text)) in enumerate(COMMANDS.items()):
    app.command(f"spotsweep_flows.commands.{function}", name=name, help=help_text, sort_key=position)


def main() -> None:
    gc.set_threshold(100_000)  # Otherwise a quarter of the imports' time goes to garbage collection.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The locale's encoding may lack a character that is printed.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        code = app(exit_on_error=False) or 0
        sys.stdout.flush()
    except CycloptsError:
        code = BadInput.exit_code
    except (KeyboardInterrupt, BrokenPipeError):
        code = 1
    except Exception as error:
        code = _report(error)
    sys.stderr.flush()
    os._exit(code)  # Everything is saved, and the libraries' exit handlers take seconds.


def _report(error: Exception) -> int:
    """Print the error, with a traceback only if it is unexpected, and return the exit code."""
    is_from_aws = type(error).__module__.startswith("boto")
    if is_from_aws or isinstance(error, RuntimeError):
        from spotsweep_aws.errors import is_logged_out

        if is_logged_out(error):
            error = SweepError(f"{error}\nLog in to AWS (`aws sso login`, say) and run the same command again.")
    is_expected = hasattr(error, "exit_code") or isinstance(error, OSError) or is_from_aws
    if not is_expected:
        traceback.print_exception(error)
    print(explain(error), file=sys.stderr)
    return getattr(error, "exit_code", 1)
