"""`check`: finding what is wrong with a sweep before anything trains."""

import json

from spotsweep.formatting import counted
from spotsweep.tasks.registry import task_of
from spotsweep_flows.backends.registry import get_backend
from spotsweep_flows.commands.options import AsJson, Overrides, SweepFile, Target
from spotsweep_flows.inputs import Inputs
from spotsweep_flows.ui.console import say
from spotsweep_flows.ui.display import describe_data, describe_probes


def check(spec: SweepFile, /, *, on: Target = "local", overrides: Overrides = (), as_json: AsJson = False) -> None:
    backend = get_backend(on)
    inputs = Inputs(spec, overrides, backend.account, backend.has_gpu)
    inputs.check_variables()
    inputs.dry_run_models(strict=True)
    data = inputs.data.summary
    task = task_of(data)
    objective = task.objective(inputs.spec, inputs.defaults_version)
    lines = [f"{counted(len(inputs.spec.plan), 'trial')}, ranked by validation {objective.metric}."]
    if note := describe_probes(inputs.spec):
        lines.append(note)
    if warning := task.too_few_images(objective):
        lines.append(warning)
    lines += backend.check(inputs)
    if as_json:
        findings = {
            "task": data.task,
            "classes": data.classes,
            "data": data.totals().model_dump(),
            "notes": data.notes + lines,
        }
        print(json.dumps(findings, indent=1))
    else:
        describe_data(data, by_class=True)
        say("\n".join(lines))
