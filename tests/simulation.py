"""The real slots, ledger, budget and claims on moto, under a fake clock, with pretend workers and seeded faults."""

import random
from collections import Counter
from dataclasses import dataclass, field

from botocore.exceptions import ReadTimeoutError
from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends

from spotsweep.search.claims import Claims
from spotsweep_aws import deadman, reaper
from spotsweep_aws.account import Aws, Timing, tags_of
from spotsweep_aws.budget import ADDRESS_PRICE, GIB_PRICE, Budget
from spotsweep_aws.ledger import Exit, Ledger
from spotsweep_aws.offers import InstanceType
from spotsweep_aws.orders import Plan
from spotsweep_aws.rehearsal.connect import dummy_session
from spotsweep_aws.rehearsal.strict import AMI, Strict, list_price, refuse, spot_price
from spotsweep_aws.rehearsal.world import World
from spotsweep_aws.site import Site
from spotsweep_aws.slot import Slot
from spotsweep_aws.stack import deploy

TICK = 45
TRIAL_SECONDS = 180


class Died(BaseException):
    """The controller is killed."""


class Memory:
    url = "memory"

    def __init__(self, objects, around=lambda action: action()):
        self.objects, self._around = objects, around

    def get(self, key):
        return self._around(lambda: self.objects.get(key))

    def create(self, key, data):
        return self._around(lambda: self.objects.setdefault(key, data) is data)

    def list(self, folder, after=""):
        return self._around(lambda: {key: "" for key in sorted(self.objects) if key.startswith(f"{folder}/")})


@dataclass
class Faults:
    """Each is a probability: for a call, an instance or an offer."""

    throttling: float = 0
    lost_reply: float = 0
    death: float = 0
    cancel: float = 0
    reclaim: float = 0
    no_capacity: float = 0
    lag: float = 0
    refusal: str = "InsufficientInstanceCapacity"
    errors: dict = field(default_factory=dict)  # The code with which an operation always fails.
    ending: str | None = None  # With which every instance dies before its worker starts.


class Faulty(Strict):
    def __init__(self, simulation):
        super().__init__(simulation.timing, lag=simulation.faults.lag)
        self._simulation = simulation

    def refusal(self, market, instance_type, zone):
        simulation = self._simulation
        luck = random.Random(f"{simulation.seed} {market} {instance_type} {zone} {simulation.now // 300}").random()
        return simulation.faults.refusal if luck < simulation.faults.no_capacity else None

    def call(self, service, operation, request, moto):
        if code := self._simulation.faults.errors.get(operation):
            refuse(code)
        return self._simulation.disturb(lambda: Strict.call(self, service, operation, request, moto))


class Worker:
    def __init__(self, simulation, tags):
        self._simulation, self._ledger, self._claims = simulation, Ledger(simulation.store), Claims(simulation.store)
        self._launch, self._task, self._left = self._ledger.launches()[int(tags["spotsweep:launch"])], None, 0
        luck = simulation.random.random
        is_doomed = tags["rehearsal:market"] == "spot" and luck() < simulation.faults.reclaim
        self._reclaim_at, self._has_notice = simulation.now + 400 * luck() if is_doomed else float("inf"), luck() < 0.5

    def _exit(self, reason):
        self._ledger.record(self._launch.number, "exit", Exit(at=self._simulation.now, reason=reason))
        return "Client.InstanceInitiatedShutdown"

    def ending(self):
        simulation = self._simulation
        if simulation.faults.ending:
            simulation.store.objects[f"logs/{self._launch.machine}.log"] = b"the last words of the boot script"
            return simulation.faults.ending
        self._ledger.record(self._launch.number, "booted", simulation.now)
        if simulation.now >= self._reclaim_at:
            return self._exit("reclaimed") if self._has_notice else "Server.SpotInstanceTermination"
        if simulation.now >= self._launch.order.wrap_up_at:
            return self._exit("deadline")
        if self._task is None:
            free = {task: each for task, each in self._claims.survey(simulation.pending()).items() if not each.holder}
            self._task = next((t for t in free if self._claims.take(t, free[t], f"{self._launch.machine}.0")), None)
            self._left = TRIAL_SECONDS
            return None if self._task else self._exit("drained")
        self._left -= TICK
        if self._left <= 0:
            simulation.finished[self._task] += 1
            self._task = None
        return None

    def shut_down(self):
        return True


def deployed():
    session = dummy_session()
    Strict(Timing()).install(session)
    return deploy(Aws(session), "spotsweep", {}, {"team": "vision"})[0]


class Simulation:
    def __init__(self, stack, faults, seed=0, budget=None, trials=4):
        ec2_backends[DEFAULT_ACCOUNT_ID]["us-east-1"].reservations.clear()  # Those of earlier simulations.
        self.stack, self.faults, self.seed, self.random = stack, faults, seed, random.Random(seed)
        self.now, self.trials, self.finished, self.said = 2e9, trials, Counter(), []
        self.timing, self.budget = Timing(now=lambda: self.now), budget or Budget(10, 5, 1)
        self.store, self.volume_dollars, self.most_at_once, self.is_calm = Memory({}), 0, 0, False
        self.plain, self.aws = (Aws(SESSION, self.timing) for _ in range(2))
        self.strict = Faulty(self)
        for service in ("ec2", "scheduler"):
            for retry in (True, False):
                client = self.aws.client(service, retry=retry)
                client._make_api_call = self._through_strict(service, client._make_api_call)
        self.world = World(self.plain, lambda name, tags, volume: Worker(self, tags))
        types = [InstanceType(name, "x86_64", 4, True, list_price(name)) for name in ("g6.xlarge", "g4dn.xlarge")]
        self.plan = Plan(
            budget=self.budget,
            types=types,
            ami=AMI,
            image="image",
            volume_gib=30,
            tags={"cost": "a1"},
            user_data=lambda *_: "#!",
        )

    def _through_strict(self, service, moto):
        return lambda operation, request: self.strict.call(service, operation, request, moto)

    def disturb(self, action):
        faults, luck = Faults() if self.is_calm else self.faults, self.random.random
        if luck() < faults.cancel:
            self.store.objects["cancel"] = b"cancel"
        if luck() < faults.throttling:
            refuse("RequestLimitExceeded", status=503)
        if luck() < faults.death / 2:
            raise Died
        reply = action()
        if luck() < faults.death / 2:
            raise Died
        if luck() < faults.lost_reply:
            raise ReadTimeoutError(endpoint_url="moto")
        return reply

    def pending(self):
        return [task for task in map(str, range(self.trials)) if not self.finished[task]]

    def is_waiting(self):
        return bool(self.disturb(lambda: Claims(self.store).free(self.pending())))

    def machine_ended(self, machine):
        alive = {tags_of(each)["spotsweep:launch"] for each in reaper.instances(self.plain, self.stack)}
        assert str(int(machine[-4:])) not in alive, "a running machine was declared to have ended"
        self.disturb(lambda: Claims(self.store).declare_ended(machine, "ended"))

    def slots(self):
        ledger = Ledger(Memory(self.store.objects, self.disturb))
        site = Site(self.aws, self.stack, f"s3://bucket/sweeps/{self.seed}", ledger, self, self.said.append)
        return [Slot(site, number, self.plan) for number in range(self.budget.instances)]

    def tick(self, seconds=TICK):
        self.now += seconds
        self.world.tick()
        self.volume_dollars += sum(each["Size"] for each in self.volumes()) * GIB_PRICE * seconds / 3600

    def volumes(self):
        return [
            each
            for each in self.plain.each("ec2", "describe_volumes", "Volumes")
            if "spotsweep:volume" in tags_of(each)
        ]

    def instances(self):
        return self.plain.instances()

    def control(self):
        """As the flow does, starting again after each death. Returns how the sweep ended."""
        for life in range(200):
            if life == 20:  # Each start reads the whole ledger, so at some length it could never get further.
                self.faults.death = 0
            slots = left = self.slots()
            try:
                while left := [slot for slot in left if not slot.step()]:
                    self.tick()
            except Died:
                for _ in range(self.random.choice([0, 1, 3, 20])):
                    self.tick()
                continue
            if not self.pending() or "cancel" in self.store.objects or all(slot.out_of_budget for slot in slots):
                return "finished" if not self.pending() else "cancelled" if "cancel" in self.store.objects else "budget"
        raise AssertionError("the sweep never ended")

    def bill(self):
        """In dollars, from moto's own records."""
        dollars = self.volume_dollars
        for instance in self.instances():
            tags, name = tags_of(instance), instance["InstanceType"]
            price = (
                spot_price(name, instance["Placement"]["AvailabilityZone"])
                if tags["rehearsal:market"] == "spot"
                else list_price(name)
            )
            seconds = float(tags.get("rehearsal:ended", self.now)) - float(tags["rehearsal:at"])
            dollars += (price + ADDRESS_PRICE + 105 * GIB_PRICE) * max(60, seconds) / 3600
        return dollars

    def leftovers(self):
        instances = [each["InstanceId"] for each in reaper.instances(self.plain, self.stack)]
        return instances + [each["VolumeId"] for each in self.volumes()] + list(deadman.armed(self.plain, self.stack))


SESSION = dummy_session()
