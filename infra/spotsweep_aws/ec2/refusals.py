"""What EC2's latest refusals, as the ledger has them, mean for a slot's next request."""

from spotsweep_aws.account import Timing
from spotsweep_aws.ec2.ledger import Launch
from spotsweep_aws.ec2.offers import Market, Offer

NO_CAPACITY = {
    "InsufficientInstanceCapacity",
    "InsufficientCapacity",
    "UnfulfillableCapacity",
    "Unsupported",
    "InsufficientFreeAddressesInSubnet",
    "SpotMaxPriceTooLow",
}
NO_QUOTA = {"MaxSpotInstanceCountExceeded", "VcpuLimitExceeded", "InstanceLimitExceeded"}
PASSES = 10  # Through all the offers, over the time that we wait for capacity.


class Refusals:
    """A slot's requests that found no capacity or quota in this run, since it got an instance or any instance ended.

    The offers are tried in passes. A pass is a series of requests with no pause between them.
    """

    def __init__(self, launches: list[Launch], slot: int, first_launch: int, timing: Timing) -> None:
        self._timing = timing
        self._accepted = [launch for launch in launches if launch.instance]
        last_end = max((launch.end.noticed for launch in self._accepted if launch.end), default=0)
        self._refused: list[Launch] = []
        for launch in launches[first_launch:]:
            if launch.order.slot == slot and launch.instance:
                self._refused = []
            elif launch.order.slot == slot and launch.order.at >= last_end and _code(launch) in NO_CAPACITY | NO_QUOTA:
                self._refused.append(launch)
        self._this_pass = self._last_pass(timing.now())

    @property
    def codes(self) -> set[str]:
        """EC2's error codes in this pass."""
        return set(map(_code, self._this_pass))

    @property
    def pause(self) -> float:
        """The seconds between two passes. A quota that we ourselves hold comes free sooner than capacity does."""
        if self._refused and self._is_lagging_spot_quota(self._refused[-1]):
            return self._timing.check_in
        return self._timing.capacity / PASSES

    @property
    def is_first_pass(self) -> bool:
        return self._this_pass == self._refused

    @property
    def has_waited_enough(self) -> bool:
        """Whether a pass has begun after the time that we wait for capacity was over."""
        if not self._refused:
            return False
        last_pass = self._last_pass(self._refused[-1].order.at)
        return last_pass[0].order.at > self._refused[0].order.at + self._timing.capacity

    def rules_out(self, offer: Offer) -> bool:
        """Whether the offer is to be left out of the rest of this pass."""
        # On-demand would cost 2.5 times as much, to the end of the sweep.
        if offer.market == "on-demand" and any(map(self._is_lagging_spot_quota, self._this_pass)):
            return True
        return any(_fails_alike(offer, launch) for launch in self._this_pass)

    def is_quota_in_use(self) -> bool:
        """Whether any of the sweep's own instances may count against a quota."""
        is_running = any(not launch.end for launch in self._accepted)
        return is_running or self._has_just_ended("spot") or self._has_just_ended("on-demand")

    def _last_pass(self, until: float) -> list[Launch]:
        requests: list[Launch] = []
        for launch in reversed(self._refused):
            if until - launch.order.at >= self.pause:
                break
            requests.insert(0, launch)
            until = launch.order.at
        return requests

    def _is_lagging_spot_quota(self, refused: Launch) -> bool:
        return refused.order.offer.market == "spot" and _code(refused) in NO_QUOTA and self._has_just_ended("spot")

    def _has_just_ended(self, market: Market) -> bool:
        ends = [launch.end for launch in self._accepted if launch.end and launch.order.offer.market == market]
        return any(self._timing.now() < end.at + self._timing.quota for end in ends)


def _code(launch: Launch) -> str:
    return launch.end.message if launch.end and launch.end.reason == "refused" else ""


def _fails_alike(offer: Offer, launch: Launch) -> bool:
    """A quota is the same in every zone, though a smaller type may still fit under it."""
    refused = launch.order.offer
    same_kind = (offer.market, offer.type) == (refused.market, refused.type)
    return same_kind and (_code(launch) in NO_QUOTA or offer.subnet == refused.subnet)
