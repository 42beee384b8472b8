"""What a sweep has spent, what it may yet spend, and how long the next instance may therefore run."""

from dataclasses import dataclass
from typing import Any

from spotsweep_aws.account import Timing
from spotsweep_aws.ec2.ledger import Launch

GIB_PRICE = 0.16 / 730  # Dollars an hour for gp3: twice the US price, which covers the dearest region.
ADDRESS_PRICE = 0.005  # Dollars an hour for a public IPv4 address.
SHORTEST_BILL = 60  # Seconds.
ROUNDING = 0.001  # Dollars. Launches reserve the whole budget, so their sum can pass it by a rounding error.


@dataclass(frozen=True)
class Budget:
    """The most that a sweep may spend, how long it may run, and how many instances may run at once."""

    dollars: float
    hours: float
    instances: int


def cost(launch: Launch, now: float, *, worst: bool = False) -> float:
    """Return a launch's cost so far or, with `worst`, its cost if everything is left to run until its deadline."""
    request = launch.order
    if launch.end and launch.end.reason == "refused":
        return _cost_of_stray(launch, now)
    if worst:
        now = request.volume_gone_by
    estimate = request.offer.ceiling if worst else request.offer.price
    price = launch.end.price if launch.end else estimate
    seconds = max(SHORTEST_BILL, _billed_until(launch, now) - request.at)
    volume_seconds = min(launch.released or now, request.volume_gone_by) - request.at
    return ((price + request.extras) * seconds + request.volume_price * volume_seconds) / 3600


def _cost_of_stray(launch: Launch, now: float) -> float:
    """EC2 may refuse one controller's request, and accept the same from another. That instance is terminated."""
    if not launch.instance:
        return 0
    request = launch.order
    until = launch.stopped.at if launch.stopped else min(now, request.stopped_by)
    return (request.offer.ceiling + request.extras) * max(SHORTEST_BILL, until - request.at) / 3600


def running_seconds(launches: list[Launch], now: float) -> float:
    """Return the time during which at least one instance ran."""
    total = 0.0
    covered = 0.0
    for launch in sorted(launches, key=lambda launch: launch.order.at):
        until = _billed_until(launch, now)
        total += max(0, until - max(covered, launch.order.at))
        covered = max(covered, until)
    return total


def useful_instances(dollars: float, price: float, timing: Timing) -> int:
    """Return how many instances the money can run for long enough to be worth booting."""
    return max(0, int(3600 * dollars / price / timing.useful_launch))


def allowance(budget: Budget, launches: list[Launch], price: float, volume_price: float, timing: Timing) -> float:
    """Return how many seconds the next launch may run: its share of the unreserved money over its worst-case price."""
    now = timing.now()
    free = budget.dollars - sum(cost(launch, now, worst=True) for launch in launches)
    running = sum(launch.is_running(now) for launch in launches)
    shares = min(max(1, budget.instances - running), useful_instances(free, price + volume_price, timing))
    if running and not shares:  # What is left is better kept for when they have ended.
        return 0
    share = free / max(1, shares)
    affordable = (3600 * share - volume_price * timing.volume_linger) / (price + volume_price)
    if affordable < SHORTEST_BILL:
        return 0
    return min(affordable, 3600 * budget.hours - running_seconds(launches, now)) - 2 * timing.shutdown


def may_exceed(budget: Budget, launches: list[Launch], now: float) -> bool:
    """Whether the launches would pass a limit if each ran to its deadline, as they may once a limit is lowered."""
    dollars = sum(cost(launch, now, worst=True) for launch in launches)
    last_deadline = max(launch.order.deadline for launch in launches)
    return dollars > budget.dollars + ROUNDING or running_seconds(launches, last_deadline) > 3600 * budget.hours


def spending(launches: list[Launch], now: float) -> dict[str, Any]:
    """Summarise a sweep's launches and what they have cost so far."""
    return {
        "launches": sum(launch.instance is not None for launch in launches),
        "running": sum(launch.is_running(now) for launch in launches),
        "interruptions": sum(bool(launch.end and launch.end.reason == "reclaimed") for launch in launches),
        "cost_usd": round(sum(cost(launch, now) for launch in launches), 4),
        "hours": round(running_seconds(launches, now) / 3600, 4),
        "image": launches[-1].order.image if launches else None,
    }


def _billed_until(launch: Launch, now: float) -> float:
    return launch.end.at if launch.end else min(now, launch.order.stopped_by)
