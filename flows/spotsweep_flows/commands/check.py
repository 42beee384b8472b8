"""`check`: finding what is wrong with a sweep before anything trains."""

import json
from typing import Annotated

from cyclopts import Parameter

from spotsweep.formatting import counted
from spotsweep.scoring.objective import Objective
from spotsweep_flows.backends.registry import get_backend
from spotsweep_flows.commands.options import Overrides, SweepFile, Target
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.ui.console import say
from spotsweep_flows.ui.display import describe_data, describe_probes

AsJson = Annotated[bool, Parameter(name="--json")]


def check(spec: SweepFile, /, *, on: Target = "local", overrides: Overrides = (), as_json: AsJson = False) -> None:
    backend = get_backend(on)
    inputs = Inputs(spec, overrides, backend.account, backend.has_gpu)
    inputs.check_variables()
    inputs.dry_run_models(strict=True)
    data = inputs.data.summary
    objective = Objective.of(inputs.spec.config, data, inputs.defaults_version)
    lines = [f"{counted(len(inputs.spec.plan), 'trial')}, ranked by validation {objective.metric}."]
    if note := describe_probes(inputs.spec):
        lines.append(note)
    if warning := objective.too_few_images(data):
        lines.append(warning)
    lines += backend.check(inputs)
    if as_json:
        findings = {"classes": data.classes, "data": data.totals().model_dump(), "notes": data.notes + lines}
        print(json.dumps(findings, indent=1))
    else:
        describe_data(data, by_class=True)
        say("\n".join(lines))
