"""What a sweep on EC2 will take in time and money: from its models beforehand, and later from its epochs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from spotsweep.formatting import duration
from spotsweep.spec.config import Cloud
from spotsweep.state.sweep import Sweep
from spotsweep_aws.account import Aws, Timing
from spotsweep_aws.ec2 import budget
from spotsweep_aws.ec2.launch_request import WRAP_UP_SHARE
from spotsweep_aws.ec2.ledger import Launch
from spotsweep_aws.ec2.offers import Market, Offer, Shortlist, instance_types
from spotsweep_aws.ec2.quotas import allowed_by_plan
from spotsweep_flows.backends.workload import shortest_share, sweep_workload
from spotsweep_flows.ui.display import seconds_left

if TYPE_CHECKING:
    from spotsweep_flows.inputs import Inputs

OVERHEAD_SECONDS = 300  # For an instance to boot and pull the image, and for the test of the winner.
EXTRAS_PRICE = 135 * budget.GIB_PRICE + budget.ADDRESS_PRICE  # Dollars an hour for the usual disks, and the address.
MODEL_ERROR = 2  # The factor, either way, that is allowed for on an estimate from the models' operations.
PACE_ERROR = 1.4  # Likewise from the finished epochs.


@dataclass(frozen=True)
class Span:
    """The least and the most that is expected."""

    low: float
    high: float

    def scaled(self, factor: float, plus: float = 0) -> "Span":
        return Span(self.low * factor + plus, self.high * factor + plus)


class Estimate:
    """Works out how long each instance type that a sweep may use would take over it."""

    def __init__(self, aws: Aws, inputs: "Inputs", *, share_left: float = 1, cached_only: bool = False) -> None:
        self._cloud = cloud = inputs.config.cloud
        self._spec = spec = inputs.spec
        self._timing = aws.timing
        types = allowed_by_plan(aws, instance_types(aws, cloud.instance_types))
        whole, self.is_counted = sweep_workload(spec, inputs.data.summary, inputs.code, cached_only=cached_only)
        self._seconds = {instance_type.name: (whole * share_left).seconds_on(instance_type) for instance_type in types}
        boots = OVERHEAD_SECONDS * min(cloud.instances, len(spec.plan))
        markets: list[Market] = ["spot"] if cloud.spot_only else ["spot", "on-demand"]
        self.shortlist = Shortlist(types, markets, {name: boots + work for name, work in self._seconds.items()})

    def instances_at_once(self, offer: Offer) -> int:
        price = offer.ceiling + budget.ADDRESS_PRICE
        affordable = budget.useful_instances(self._cloud.max_cost_usd, price, self._timing)
        return min(self._cloud.instances, max(1, affordable))

    def describe(self, offer: Offer, launches: list[Launch]) -> list[str]:
        """Say what the work that is left would take on this offer, and whether the limits allow for that."""
        instances = min(self.instances_at_once(offer), len(self._spec.plan))
        work = self._seconds[offer.type] / instances
        seconds = Span(work * shortest_share(self._spec) + OVERHEAD_SECONDS, work + OVERHEAD_SECONDS)
        seconds = Span(seconds.low / MODEL_ERROR, seconds.high * MODEL_ERROR)
        dollars = seconds.scaled(instances * (offer.price + EXTRAS_PRICE) / 3600)
        basis = "the models' operations" if self.is_counted else "a ResNet-18 in place of a model that was not counted"
        expected = (
            f"Expect {_durations(seconds)} and {_dollars(dollars)}, with {instances} x {offer.type}. "
            f"That is rough: it comes from {basis} and the hardware's nominal speed, with a factor of "
            f"{MODEL_ERROR} either way and no interruptions."
        )
        return [expected, *_warnings(self._cloud, offer, seconds, dollars, launches, self._timing)]


def forecast(sweep: Sweep, launches: list[Launch], timing: Timing) -> list[str]:
    """Say what the sweep will take at the pace of its finished epochs. The list is empty until there are some."""
    now = timing.now()
    left = seconds_left(sweep, sweep.trials())
    accepted = [launch for launch in launches if launch.instance]
    if left is None or not accepted:
        return []
    paid_for = [launch for launch in accepted if launch.is_running(now)] or accepted[-1:]
    hourly = sum(launch.order.offer.price + launch.order.extras + launch.order.volume_price for launch in paid_for)
    seconds = Span(left / PACE_ERROR, left * PACE_ERROR)
    dollars = seconds.scaled(hourly / 3600)
    in_all = dollars.scaled(1, plus=budget.spending(launches, now)["cost_usd"])
    expected = f"At the pace of its epochs so far, expect {_durations(seconds)} more, and {_dollars(in_all)} in all."
    offer = paid_for[-1].order.offer
    return [expected, *_warnings(sweep.spec.config.cloud, offer, seconds, dollars, launches, timing)]


def _warnings(
    cloud: Cloud, offer: Offer, seconds: Span, dollars: Span, launches: list[Launch], timing: Timing
) -> list[str]:
    """Warn of each limit that is too low for what has been spent and what is to come."""
    spent = budget.spending(launches, timing.now())
    # No instance is launched unless this much is left, at the on-demand price.
    least_hours = (timing.shortest_launch + 2 * timing.shutdown) / 3600
    least_dollars = least_hours * (offer.ceiling + EXTRAS_PRICE)
    limits = {
        "max_cost_usd": (cloud.max_cost_usd, dollars.scaled(1, plus=spent["cost_usd"]), least_dollars),
        "max_hours": (cloud.max_hours, seconds.scaled(1 / 3600, plus=spent["hours"]), least_hours),
    }
    warnings = []
    for key, (limit, needed, least) in limits.items():
        enough = needed.high / (1 - WRAP_UP_SHARE) + least  # Trials pause before a launch's time is over.
        if limit < enough:
            verdict = "will not" if limit < max(needed.low, least) else "may not"
            warnings.append(f"cloud.{key} ({limit:g}) {verdict} suffice. To be safe, raise it to {enough:.2f}.")
    return warnings


def _durations(seconds: Span) -> str:
    return f"{duration(seconds.low)} to {duration(seconds.high)}"


def _dollars(dollars: Span) -> str:
    low = f"${dollars.low:.2f}"
    high = f"${dollars.high:.2f}"
    return f"about {high}" if low == high else f"{low} to {high}"
