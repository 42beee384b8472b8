"""The parameters that commands share."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from spotsweep_flows.backends.registry import BackendName

Target = Annotated[BackendName, Parameter(help="Where the sweep runs. moto rehearses AWS on this computer.")]
AccountName = Annotated[Literal["aws", "moto"], Parameter(help="aws is your real account; moto is the rehearsal's.")]
SweepFile = Annotated[Path, Parameter(help="The sweep file.")]
SweepAddress = Annotated[str, Parameter(name="DIR", help="A sweep's folder, or its s3:// address.")]
Overrides = Annotated[tuple[str, ...], Parameter(name="--set", help="Override a setting, as key=value. Repeatable.")]
StackName = Annotated[str, Parameter(help="The CloudFormation stack.")]
Region = Annotated[str | None, Parameter(help="The AWS region. By default, that of your AWS profile.")]
Force = Annotated[bool, Parameter(help="Replace the file that -o names, whoever wrote it.")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
