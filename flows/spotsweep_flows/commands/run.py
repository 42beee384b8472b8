"""`run`: running a sweep, or resuming it."""

import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import NonNegativeInt

from spotsweep_flows.access.presence import starting
from spotsweep_flows.backends.registry import get_backend
from spotsweep_flows.commands.options import Overrides, SweepFile, Target
from spotsweep_flows.servers.prefect_client import quieten_prefect

EXIT_CODES = {"finished": 0, "budget": 3, "cancelled": 1}

Out = Annotated[str | None, Parameter(help="The sweep's folder, or its s3:// address. By default, runs/NAME.")]
Interrupt = Annotated[NonNegativeInt, Parameter(help="With --on moto, simulate this many spot interruptions.")]
Promote = Annotated[bool, Parameter(help="Make the model MLflow's champion if it beats the present one.")]
Detach = Annotated[bool, Parameter(help="With --on aws, return once the sweep is under way, and leave it to run.")]


def run(
    spec: SweepFile,
    /,
    *,
    on: Target = "local",
    out: Out = None,
    overrides: Overrides = (),
    interrupt: Interrupt = 0,
    promote: Promote = False,
    detach: Detach = False,
) -> int:
    started = time.time()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, _keep_interrupting)
    try:
        with ExitStack() as startup:
            startup.enter_context(starting())  # Before any slow import, so that `cancel` knows to wait for us.
            from spotsweep_flows.inputs import Inputs

            backend = get_backend(on, interrupt)
            inputs = Inputs(spec, overrides, backend.account, backend.has_gpu)
            quieten_prefect()
            # These are imported only now, so that a mistake in the sweep file is reported at once.
            from spotsweep_flows.controller.request import RunRequest
            from spotsweep_flows.controller.run import run_or_detach

            request = replace(RunRequest.of(inputs, backend, out, promote), started=started)
            result = run_or_detach(request, startup.close, detaches=detach)
            return EXIT_CODES[result.status] if result else 0
    except KeyboardInterrupt:
        print("\nStopped. Run the same command again to resume.", file=sys.stderr)
        return 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _keep_interrupting(number: int, _: object) -> None:
    """Raise KeyboardInterrupt, and raise it again every half second unless an exception is being handled.

    Python drops an exception that is raised inside a finalizer, and imports are full of finalizers.
    """
    sys.unraisablehook = lambda _: None
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    if number != signal.SIGALRM or sys.exception() is None:
        raise KeyboardInterrupt
