"""The `spotsweep` command. Each command imports what it needs, so that `--help` and mistakes come back at once."""

import gc
import json
import os
import signal
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, CycloptsError, Parameter, validators

from spotsweep import __version__
from spotsweep.errors import BadInput, explain

app = App(
    name="spotsweep",
    help="Find the best way to train an image classifier, on this computer or on EC2 spot GPUs.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)

On = Annotated[
    Literal["local", "moto", "aws", "ray"], Parameter(help="Where it runs. moto rehearses AWS on this computer.")
]
Account = Annotated[Literal["aws", "moto"], Parameter(help="The real account, or the rehearsal's.")]
Spec = Annotated[Path, Parameter(help="The sweep file.")]
Folder = Annotated[str, Parameter(name="DIR", help="A sweep's folder, or its s3:// address.")]
Overrides = Annotated[tuple[str, ...], Parameter(name="--set", help="key=value, over the file's own. Repeatable.")]
StackName = Annotated[str, Parameter(help="The CloudFormation stack.")]
Region = Annotated[str | None, Parameter(help="Your AWS profile's unless given.")]
EXIT_CODES = {"finished": 0, "budget": 3, "cancelled": 1}


@app.command(sort_key=1)
def init(
    data: Annotated[str, Parameter(help="Your images.")],
    /,
    *,
    out: Annotated[Path, Parameter(alias="-o")] = Path("sweep.yaml"),
) -> None:
    """Look at the data, and write a sweep file that suits it."""
    from spotsweep_flows.checking import write_starter

    write_starter(data, out)
    check(out)
    print(f"Wrote {out}. Next: spotsweep run {out}")


@app.command(sort_key=2)
def check(
    spec: Spec,
    /,
    *,
    on: On = "local",
    overrides: Overrides = (),
    as_json: Annotated[bool, Parameter(name="--json")] = False,
) -> None:
    """Check the sweep file and its data; for AWS also the credentials, stack, quota and worst-case cost."""
    from spotsweep_flows.inputs import Inputs

    inputs = Inputs(spec, overrides, on)
    from spotsweep_flows import checking, display

    lines = checking.check(inputs)
    if as_json:
        print(json.dumps(inputs.data.summary.as_result() | {"notes": inputs.data.summary.notes + lines}, indent=1))
    else:
        display.describe_data(inputs.data.summary, by_class=True)
        display.say("\n".join(lines))


@app.command(sort_key=3)
def run(
    spec: Spec,
    /,
    *,
    on: On = "local",
    out: Annotated[
        str | None, Parameter(help="The sweep's folder, or its s3:// address. runs/<name> unless given.")
    ] = None,
    overrides: Overrides = (),
    interrupt: Annotated[
        int, Parameter(help="On moto, reclaim this many instances.", validator=validators.Number(gte=0))
    ] = 0,
    promote: Annotated[bool, Parameter(help="Make the model MLflow's champion if it beats the present one.")] = False,
) -> int:
    """Run a sweep, or resume it."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, _keep_interrupting)
    try:
        from spotsweep_flows.inputs import Inputs

        inputs = Inputs(spec, overrides, on)
        from spotsweep_flows.request import Request
        from spotsweep_flows.running import run_sweep

        return EXIT_CODES[run_sweep(Request.of(inputs, out, interrupt, promote))["status"]]
    except KeyboardInterrupt:
        print("\nStopped. Run the same command again to resume.", file=sys.stderr)
        return 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _keep_interrupting(number: int, _: object) -> None:
    """Python drops a KeyboardInterrupt that falls in a finalizer, which imports are full of. Repeat it until heard."""
    sys.unraisablehook = lambda _: None
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    if number != signal.SIGALRM or sys.exception() is None:
        raise KeyboardInterrupt


@app.command(sort_key=4)
def status(
    folder: Folder,
    /,
    *,
    on: Account = "aws",
    follow: Annotated[bool, Parameter(help="Keep watching until it ends.")] = False,
) -> None:
    """Show a sweep's leaderboard and spend."""
    from spotsweep_flows import watching

    watching.status(folder, on, follow)


@app.command(sort_key=5)
def predict(
    folder: Folder, /, *images: Path, out: Annotated[Path | None, Parameter(alias="-o")] = None, on: Account = "aws"
) -> int:
    """Label image files, or folders of them, as CSV."""
    from spotsweep.evaluation.predict import image_files, write_predictions
    from spotsweep_flows.api import load

    files, classifier = image_files(images), load(folder, on).classifier
    with out.open("w", encoding="utf-8", errors="backslashreplace") if out else nullcontext(sys.stdout) as target:
        unreadable = write_predictions(classifier, files, target)
    for file, reason in unreadable:
        print(f"Skipped {file}: {reason}.", file=sys.stderr)
    return 2 if len(unreadable) == len(files) else 0


@app.command(sort_key=6)
def ui(*, port: int = 5050) -> None:
    """Open the MLflow UI on loopback."""
    from spotsweep.tracking.server import serve_ui

    serve_ui(port)


@app.command(sort_key=7)
def report(folder: Folder, /, *, on: Account = "aws") -> None:
    """Build a sweep's report again."""
    from spotsweep_flows import watching

    watching.report(folder, on)


@app.command(sort_key=8)
def logs(folder: Folder, /, *, on: Account = "aws") -> None:
    """Print the logs of a sweep's machines."""
    from spotsweep_flows import watching

    watching.logs(folder, on)


@app.command(name="list", sort_key=9)
def list_sweeps(*, on: On = "local", stack: StackName = "spotsweep", region: Region = None) -> None:
    """List the sweeps under runs/, or with --on aws those of a stack."""
    from spotsweep_flows import watching

    watching.list_sweeps(on, stack, region)


@app.command(sort_key=10)
def cancel(folder: Folder, /, *, on: Account = "aws", region: Region = None) -> None:
    """Stop a sweep, whoever started it, and release its machines."""
    from spotsweep_flows import watching

    watching.cancel(folder, on, region)


@app.command(sort_key=11)
def schedule(
    spec: Spec,
    /,
    *,
    on: On = "local",
    out: Annotated[Path | None, Parameter(help="Where each firing's folder goes.")] = None,
    work_pool: Annotated[str | None, Parameter(help="Register with this Prefect work pool, and exit.")] = None,
) -> None:
    """Run a sweep at the times in its `schedule:`."""
    from spotsweep_flows.inputs import Inputs
    from spotsweep_flows.schedule import schedule as serve

    serve(Inputs(spec, (), on), out, work_pool)


@app.command(sort_key=12)
def deploy(
    *,
    on: Account = "aws",
    stack: StackName = "spotsweep",
    region: Region = None,
    tag: Annotated[tuple[str, ...], Parameter(help="key=value, for everything in the stack. Repeatable.")] = (),
    network: Annotated[
        Literal["public", "private"] | None, Parameter(help="private has no internet, and costs about $44 a month.")
    ] = None,
    subnets: Annotated[str | None, Parameter(help="Your own, separated by commas, in place of a new VPC.")] = None,
    permissions_boundary: Annotated[str | None, Parameter(help="The ARN of a policy that bounds every role.")] = None,
    data_bucket: Annotated[str | None, Parameter(help="Another bucket that runners may read images from.")] = None,
    database_port: Annotated[str | None, Parameter(help="Lets workers reach search.storage.")] = None,
    deploy_subject: Annotated[str | None, Parameter(help="The GitHub OIDC subject that may deploy.")] = None,
    run_subject: Annotated[str | None, Parameter(help="The GitHub OIDC subject that may run sweeps.")] = None,
    oidc_provider: Annotated[str | None, Parameter(help="The ARN of GitHub's provider, if the account has it.")] = None,
    print_template: Annotated[bool, Parameter(help="Print the template, and change nothing.")] = False,
) -> None:
    """Create or update the AWS stack. What you leave out stays as it is."""
    from spotsweep_flows import stacks

    parameters = {
        "Network": network,
        "SubnetIds": subnets and subnets.replace(" ", ""),
        "PermissionsBoundary": permissions_boundary,
        "DataBucket": data_bucket,
        "DatabasePort": database_port,
        "DeploySubject": deploy_subject,
        "RunSubject": run_subject,
        "OidcProviderArn": oidc_provider,
    }
    if print_template:
        print(stacks.TEMPLATE.read_text(), end="")
    else:
        stacks.deploy(on, stack, region, {key: value for key, value in parameters.items() if value is not None}, tag)


@app.command(sort_key=13)
def push(spec: Spec, /, *, on: Account = "aws") -> None:
    """Build and push the worker's image now, rather than at the first run, and print its address."""
    from spotsweep_flows import stacks

    stacks.push(spec, on)


@app.command(sort_key=14)
def reap(*, on: Account = "aws", stack: StackName = "spotsweep", region: Region = None) -> None:
    """Remove the instances, volumes and schedules that are past their deadlines."""
    from spotsweep_flows import stacks

    stacks.reap(on, stack, region)


@app.command(sort_key=15)
def destroy(
    *,
    on: Account = "aws",
    stack: StackName = "spotsweep",
    region: Region = None,
    delete_data: Annotated[
        bool, Parameter(help="Also delete the bucket, with every sweep in it, and the key.")
    ] = False,
) -> None:
    """Remove the AWS stack. Its bucket and key are kept."""
    from spotsweep_flows import stacks

    stacks.destroy(on, stack, region, delete_data)


def main() -> None:
    gc.set_threshold(100_000)  # Otherwise a quarter of the imports' time goes to looking for garbage.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # For a locale that lacks a letter.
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
    if type(error).__module__.startswith("boto") or isinstance(error, RuntimeError):
        from spotsweep_aws.errors import is_logged_out

        if is_logged_out(error):
            error = BadInput(f"{error}\nLog in to AWS (`aws sso login`, say) and run the same command again.", 1)
    if not (hasattr(error, "exit_code") or isinstance(error, OSError) or type(error).__module__.startswith("boto")):
        traceback.print_exception(error)
    print(explain(error), file=sys.stderr)
    return getattr(error, "exit_code", 1)
