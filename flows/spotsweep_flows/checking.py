"""`check` and `init`: what can be known before anything trains."""

import os
import re
from pathlib import Path

from spotsweep.data.sources import read_source
from spotsweep.data.starter import has_gpu, starter
from spotsweep.errors import BadInput
from spotsweep.evaluation.decision import too_few_images
from spotsweep.records import Objective
from spotsweep.spec.config import Data
from spotsweep.spec.load import usable_name
from spotsweep.spec.locate import locate
from spotsweep_aws.quotas import check_quota
from spotsweep_flows.inputs import Inputs, fetch
from spotsweep_flows.places import account


def check(inputs: Inputs) -> list[str]:
    """What the user should know, besides the data's counts. Raises if the sweep could not run."""
    inputs.try_models(strict=True)
    objective = Objective.of(inputs.config, inputs.data.summary)
    lines = [f"{len(inputs.spec.plan)} trials, ranked by validation {objective.metric}."]
    lines += filter(None, [too_few_images(objective, inputs.data.summary)])
    return lines + (_check_cloud(inputs) if inputs.on in ("aws", "moto") else [])


def _check_cloud(inputs: Inputs) -> list[str]:
    from spotsweep_aws import offers, registry
    from spotsweep_aws.budget import ADDRESS_PRICE
    from spotsweep_aws.stack import find_stack
    from spotsweep_worker import image

    cloud = inputs.config.cloud
    with account(inputs.on, cloud.region, cloud.stack) as aws:
        lines = [f"Logged in as {aws.client('sts').get_caller_identity()['Arn']}, in {aws.region}."]
        stack, types = find_stack(aws, cloud.stack), offers.instance_types(aws, cloud.instance_types)
        if missing := set(cloud.instance_types) - {each.name for each in types}:
            lines.append(f"{aws.region} has no {', '.join(sorted(missing))}.")
        offers.machine_image(aws, types[0].architecture)
        lines += check_quota(aws, types)
        if cloud.image:
            registry.given_image(aws, stack, cloud.image)
        elif inputs.on == "aws" and not registry.find_image(aws, stack, image.content_tag(types[0].architecture)):
            image.engine()
            lines.append("The worker's image will be built and pushed first.")
        best = offers.ladder(aws, stack, types)[0]
    hours = min(cloud.max_hours, cloud.max_cost_usd / cloud.instances / (best.price + ADDRESS_PRICE))
    return [
        *lines,
        f"The cheapest offer is {best}.",
        f"At worst the machines cost ${cloud.max_cost_usd:.2f}. At that price the limits allow {hours:.1f} hours.",
    ]


def write_starter(source: str, path: Path) -> None:
    if path.exists():
        raise BadInput(f"{path} exists. Remove it, or name another file with -o.")
    located = locate(source, Path.cwd())
    listing = read_source(Data(source=located), lambda url: fetch(url, "aws", ""))
    name = usable_name(re.sub(r"(\.tar)?\.\w+$", "", Path(located).name))
    if Path(located).is_absolute():
        relative = os.path.relpath(located, path.resolve().parent)
        located = located if relative.startswith("../..") else relative if relative[0] == "." else f"./{relative}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(starter(listing, located, name, has_gpu()), encoding="utf-8")
