"""Whether an account can run a sweep, and what it can cost."""

from spotsweep.spec.config import Cloud
from spotsweep_aws import offers, registry
from spotsweep_aws.budget import ADDRESS_PRICE, useful_instances
from spotsweep_aws.quotas import check_quota
from spotsweep_aws.stack import find_stack
from spotsweep_flows.accounts import account
from spotsweep_flows.targets import On
from spotsweep_worker import image


def check_cloud(cloud: Cloud, on: On) -> list[str]:
    """What the user should know. Raises if the sweep could not run."""
    with account(on, cloud.region, cloud.stack) as aws:
        lines = [f"Logged in as {aws.client('sts').get_caller_identity()['Arn']}, in {aws.region}."]
        stack, types = find_stack(aws, cloud.stack), offers.instance_types(aws, cloud.instance_types)
        stack.check_revision()
        if missing := set(cloud.instance_types) - {each.name for each in types}:
            lines.append(f"{aws.region} has no {', '.join(sorted(missing))}.")
        offers.machine_image(aws, types[0].architecture)
        lines += check_quota(aws, types)
        if cloud.image:
            registry.given_image(aws, stack, cloud.image)
        elif on == "aws" and not registry.find_image(aws, stack, image.content_tag(types[0].architecture)):
            image.engine()
            lines.append("The worker's image will be built and pushed first.")
        best = offers.ladder(aws, stack, types)[0]
    useful = useful_instances(cloud.max_cost_usd, best.ceiling + ADDRESS_PRICE, aws.timing)
    if (instances := min(cloud.instances, max(1, useful))) < cloud.instances:
        lines.append(f"cloud.max_cost_usd pays for about {instances} of the {cloud.instances} instances at once.")
    hours = min(cloud.max_hours, cloud.max_cost_usd / instances / (best.price + ADDRESS_PRICE))
    return [
        *lines,
        f"The cheapest offer is {best}.",
        f"At worst the machines cost ${cloud.max_cost_usd:.2f}. At that price the limits allow {hours:.1f} hours.",
    ]
