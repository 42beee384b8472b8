"""`check`: what can be known before anything trains."""

import json
from typing import Annotated

from cyclopts import Parameter

from spotsweep.objective import Objective
from spotsweep.wording import counted
from spotsweep_flows.commands.options import Overrides, SweepFile, Target
from spotsweep_flows.console import say
from spotsweep_flows.display import describe_data
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.targets import ON_EC2

AsJson = Annotated[bool, Parameter(name="--json")]


def check(spec: SweepFile, /, *, on: Target = "local", overrides: Overrides = (), as_json: AsJson = False) -> None:
    inputs = Inputs(spec, overrides, on)
    inputs.check_variables()
    inputs.try_models(strict=True)
    data = inputs.data.summary
    objective = Objective.of(inputs.config, data)
    lines = [f"{counted(len(inputs.spec.plan), 'trial')}, ranked by validation {objective.metric}."]
    lines += filter(None, [objective.too_few_images(data)])
    if on in ON_EC2:
        from spotsweep_flows.readiness import check_cloud

        lines += check_cloud(inputs.config.cloud, on)
    if as_json:
        print(json.dumps(data.as_result() | {"notes": data.notes + lines}, indent=1))
    else:
        describe_data(data, by_class=True)
        say("\n".join(lines))
