"""What a sweep has spent, what it may yet spend, and how long the next instance may therefore run."""

from dataclasses import dataclass
from typing import Any

from spotsweep_aws.account import Timing
from spotsweep_aws.ec2.ledger import Launch

GIB_PRICE = 0.16 / 730  # Dollars an hour for gp3: twice the US price, which covers the dearest region.
ADDRESS_PRICE = 0.005
SHORTEST_BILL = 60  # Seconds.


@dataclass(frozen=True)
class Budget:
    dollars: float
    hours: float
    instances: int


def cost(launch: Launch, now: float, *, worst: bool = False) -> float:
    """So far; or, at worst, once everything has been left to its deadline."""
    order, end = launch.order, launch.end
    if end and end.reason == "refused":
        return 0
    now = order.volume_gone_by if worst else now
    price = end.price if end else order.offer.ceiling if worst else order.offer.price
    seconds = max(SHORTEST_BILL, (end.at if end else min(now, order.stopped_by)) - order.at)
    volume_seconds = min(launch.released or now, order.volume_gone_by) - order.at
    return ((price + order.extras) * seconds + order.volume_price * volume_seconds) / 3600


def running_seconds(launches: list[Launch], now: float) -> float:
    """The time during which at least one instance ran."""
    total, covered = 0.0, 0.0
    for launch in sorted(launches, key=lambda launch: launch.order.at):
        until = launch.end.at if launch.end else min(now, launch.order.stopped_by)
        total += max(0, until - max(covered, launch.order.at))
        covered = max(covered, until)
    return total


def useful_instances(dollars: float, price: float, timing: Timing) -> int:
    """How many instances the money can run for long enough to be worth booting."""
    return max(0, int(3600 * dollars / price / timing.useful_launch))


def allowance(budget: Budget, launches: list[Launch], price: float, volume_price: float, timing: Timing) -> float:
    """Seconds until the next launch's deadline: what its share of the unreserved money buys at the worst price."""
    now = timing.now()
    free = budget.dollars - sum(cost(launch, now, worst=True) for launch in launches)
    running = sum(launch.is_running(now) for launch in launches)
    sharers = min(max(1, budget.instances - running), useful_instances(free, price + volume_price, timing))
    if running and not sharers:  # What is left is better kept for when they have ended.
        return 0
    share = free / max(1, sharers)
    affordable = (3600 * share - volume_price * timing.volume_linger) / (price + volume_price)
    if affordable < SHORTEST_BILL:
        return 0
    return min(affordable, 3600 * budget.hours - running_seconds(launches, now)) - 2 * timing.shutdown


def spending(launches: list[Launch], now: float) -> dict[str, Any]:
    return {
        "launches": sum(launch.instance is not None for launch in launches),
        "running": sum(launch.is_running(now) for launch in launches),
        "interruptions": sum(bool(launch.end and launch.end.reason == "reclaimed") for launch in launches),
        "cost_usd": round(sum(cost(launch, now) for launch in launches), 4),
        "hours": round(running_seconds(launches, now) / 3600, 4),
        "image": launches[-1].order.image if launches else None,
    }
