"""The real controllers, ledger, budget and claims on moto, under a fake clock, with pretend workers and faults.

The function is the real one too. It is invoked between ticks, and in the middle of the other controller's steps.
"""

import copy
import functools
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

from botocore.exceptions import ClientError, ReadTimeoutError
from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends

from clock import Clock
from spotsweep.spec.spec import Spec
from spotsweep.state.cancel import CancelWatch, request_cancel
from spotsweep.state.claims import Claims
from spotsweep.state.records import Trial
from spotsweep.state.sweep import Sweep
from spotsweep_aws.account import Aws, Timing, tags_of
from spotsweep_aws.ec2 import deadman, reaper
from spotsweep_aws.ec2.budget import ADDRESS_PRICE, GIB_PRICE, Budget
from spotsweep_aws.ec2.ledger import Exit, Ledger
from spotsweep_aws.ec2.runs import RUN_PREFIX, RunRecords
from spotsweep_aws.rehearsal.connect import dummy_session
from spotsweep_aws.rehearsal.strict import Strict, list_price, refuse, spot_price
from spotsweep_aws.rehearsal.world import World
from spotsweep_aws.schedules import schedules_of
from spotsweep_aws.stack import deploy
from spotsweep_flows.access.accounts import RehearsalAccount
from spotsweep_flows.backends.ec2_fleet import Ec2Fleet, release_all
from spotsweep_flows.controller.supervise import control
from spotsweep_worker.function import Event, invoke
from spotsweep_worker.work import launch_context
from support import resolved, tiny

SESSION = dummy_session()
TICK = 60
TRIAL_SECONDS = 180


class Died(BaseException):
    """The controller is killed."""


class Memory:
    def __init__(self, url, objects, around=lambda action: action()):
        self.url, self.objects, self._around = url, objects, around

    def get(self, key):
        return self._around(lambda: self.objects.get(key))

    def put(self, key, data):
        self._around(lambda: self.objects.update({key: data}))

    def create(self, key, data):
        return self._around(lambda: self.objects.setdefault(key, data) is data)

    def delete(self, key):
        self._around(lambda: self.objects.pop(key, None))

    def list(self, folder):
        return self._around(
            lambda: {key: str(hash(data)) for key, data in sorted(self.objects.items()) if key.startswith(f"{folder}/")}
        )


@dataclass
class Faults:
    """Each is a probability: for a call, an instance or an offer."""

    throttling: float = 0
    lost_reply: float = 0
    death: float = 0
    function_death: float = 0
    overlap: float = 0  # That the function takes a step just before the call, though another controller is at work.
    cancel: float = 0
    reclaim: float = 0
    hang: float = 0  # The whole machine, though it passes EC2's status checks.
    no_capacity: float = 0
    lag: float = 0
    shutdown: float = 0  # Seconds for which an instance is `shutting-down`.
    poweroff: float = 0  # Seconds for which an instance is still `running` after its worker's exit.
    notice: float = 0.5  # That a reclaim comes with one.
    spot_vcpus: float = 64
    quota_lag: float = 0
    cancel_at: int | None = None  # The number of the controller's call that a cancel comes just before.
    refusal: str = "InsufficientInstanceCapacity"
    errors: dict = field(default_factory=dict)  # The code with which an operation always fails.
    function_errors: dict = field(default_factory=dict)  # Likewise, for the function alone.
    ending: str | None = None  # With which every instance dies before its worker starts.
    idle: str | None = None  # The reason with which every worker ends, having done nothing.


class FaultyAws(Strict):
    def __init__(self, simulation):
        super().__init__(simulation.plain, lag=simulation.faults.lag)
        self._simulation, faults = simulation, simulation.faults
        self.shutdown_seconds, self.spot_vcpus, self.quota_lag = faults.shutdown, faults.spot_vcpus, faults.quota_lag

    def refusal(self, market, instance_type, zone):
        simulation = self._simulation
        luck = random.Random(f"{simulation.seed} {market} {instance_type} {zone} {simulation.now // 300}").random()
        return simulation.faults.refusal if luck < simulation.faults.no_capacity else None

    def call(self, service, operation, request, moto):
        simulation, faults = self._simulation, self._simulation.faults
        if simulation.invocations:
            simulation.function_calls.append((service, operation, request))
        if code := (faults.errors | (faults.function_errors if simulation.invocations else {})).get(operation):
            refuse(code)
        return self._simulation.disturb(lambda: Strict.call(self, service, operation, request, moto))


class Worker:
    def __init__(self, simulation, tags):
        self._simulation, self._ledger, self._claims = simulation, Ledger(simulation.store), Claims(simulation.store)
        self._launch, self._task = self._ledger.launches()[int(tags["spotsweep:launch"])], None
        self._task_ends_at, self._off_at = 0, None
        luck, faults = simulation.random.random, simulation.faults
        will_be_reclaimed = tags["rehearsal:market"] == "spot" and luck() < faults.reclaim
        self._reclaim_at = simulation.now + 400 * luck() if will_be_reclaimed else float("inf")
        self._has_notice = luck() < faults.notice
        self._hang_at = simulation.now + 600 * luck() if luck() < faults.hang else float("inf")

    def _exit(self, reason):
        self._ledger.record(self._launch.number, "exit", Exit(at=self._simulation.now, reason=reason))
        self._off_at = self._simulation.now + self._simulation.faults.poweroff
        return self.ending()

    def ending(self):
        simulation, faults = self._simulation, self._simulation.faults
        if self._off_at:
            return "Client.InstanceInitiatedShutdown" if simulation.now >= self._off_at else None
        assert not simulation.store.get(f"ended/{self._launch.machine}"), "a running machine was declared to have ended"
        simulation.store.put(f"logs/{self._launch.machine}.log", b"the last words of the machine")
        if faults.ending:
            return faults.ending
        self._ledger.record(self._launch.number, "booted", simulation.now)
        if simulation.now >= self._hang_at:
            return None
        self._ledger.beat(self._launch.number)
        if simulation.now >= self._reclaim_at:
            return self._exit("reclaimed") if self._has_notice else "Server.SpotInstanceTermination"
        if simulation.now >= self._launch.order.wrap_up_at:
            return self._exit("deadline")
        if faults.idle == "deadline":
            return None
        if faults.idle:
            return "Client.UserInitiatedShutdown" if faults.idle == "lost" else self._exit(faults.idle)
        return self._work()

    def _work(self):
        simulation = self._simulation
        if self._task and simulation.now >= self._task_ends_at:
            simulation.finish(self._task)
            self._task = None
        if self._task is None:
            free = {
                task: claim for task, claim in self._claims.survey(simulation.pending()).items() if not claim.holder
            }
            self._task = next((t for t in free if self._claims.take(t, free[t], f"{self._launch.machine}.0")), None)
            self._task_ends_at = simulation.now + TRIAL_SECONDS
        return None if self._task else self._exit("drained")

    def shut_down(self):
        is_listening = not self._off_at and self._simulation.now < min(self._hang_at, self._reclaim_at)
        if is_listening and self._ledger.launches()[self._launch.number].stopped:
            self._exit("stopped")
        return True


@functools.cache
def client_of(service, **settings):
    """Making one takes longer than some simulations do."""
    return Aws(SESSION).client(service)


def deployed(**parameters):
    session = dummy_session()
    Strict(aws := Aws(session)).install(session)
    return deploy(aws, "spotsweep", parameters, {"team": "vision"})[0]


class ClockedFleet(Ec2Fleet):
    """The real fleet, which also tells the clock what its threads are."""

    def __init__(self, simulation, inputs, sweep):
        super().__init__(RehearsalAccount(), simulation.aws, simulation.stack, inputs, sweep)
        self._clock = simulation.clock

    def supervisors(self):
        self._clock.expect(tasks := super().supervisors())
        return tasks

    def run_task(self, name, work):
        if threading.current_thread() is threading.main_thread():
            work()
            return
        succeeded = False
        try:
            with self._clock.running(name):
                work()
            succeeded = True
        finally:
            if succeeded or self._stopping.is_set():  # After the first error, time waits for the controller's `stop`.
                self._clock.resume()

    def stop(self):
        try:
            super().stop()
        finally:
            self._clock.resume()


class Simulation:
    def __init__(self, stack, inputs, faults, seed=0, budget=None, trials=4, poll=TICK):
        self.cloud, self.has_function, self.due_events, self.last_event = {}, True, [], None
        self.invocations, self.function_calls = 0, []  # How many are under way, and what they have all called.
        ec2_backends[DEFAULT_ACCOUNT_ID]["us-east-1"].reservations.clear()  # Those of earlier simulations.
        self.stack, self.faults, self.seed, self.random = stack, faults, seed, random.Random(seed)
        self.inputs, self.budget, self.trials = inputs, budget or Budget(10, 5, 1), trials
        self.now, self.finished, self.volume_dollars, self.most_at_once = 2e9, Counter(), 0, 0
        self.calls, self.cancelled_at, self.is_dead = 0, None, False
        self.clock = Clock(lambda: self.now, self.tick)
        self.timing = Timing(poll=poll, now=lambda: self.now, sleep=self._sleep, wait=self._wait)
        self.store = Memory(f"s3://bucket/sweeps/{seed}", {})
        self.controller_store = Memory(self.store.url, self.store.objects, self.disturb)
        self.plain, self.aws = (Aws(SESSION, self.timing) for _ in range(2))
        self.strict = FaultyAws(self)
        self.plain.client, self.aws.client = client_of, self._strict_client
        self.world = World(self.plain, lambda name, tags, volume: Worker(self, tags), self.due_events.append)

    def _strict_client(self, service, **settings):
        moto = client_of(service)
        client = object.__new__(type(moto))
        vars(client).update(vars(moto))
        client._make_api_call = lambda *call: self.strict.call(service, *call, moto._make_api_call)
        return client

    def _sleep(self, seconds):
        if self.invocations:
            self.tick(seconds)
        else:
            self.clock.sleep(seconds)

    def _wait(self, event, seconds):
        self.clock.sleep(seconds)
        return event.is_set()

    def disturb(self, action):
        """One call by the controller. Outside the supervisors, botocore's own retries deal with passing errors."""
        faults, luck = self.faults, self.random.random
        if not self.clock.task and threading.current_thread() is not threading.main_thread():
            return action()  # A pool's threads would draw in no fixed order.
        if self.last_event and self.invocations < 2 and luck() < faults.overlap:
            self._invoke(self.last_event, overlapping=True)
        if self.cancelled_at is None and (luck() < faults.cancel or self.calls == faults.cancel_at):
            self.cancel()
        self.calls += 1
        is_supervising = self.clock.task or self.invocations
        if is_supervising and luck() < faults.throttling:
            refuse("RequestLimitExceeded", status=503)
        self._maybe_die()
        reply = action()
        self._maybe_die()
        if is_supervising and luck() < faults.lost_reply:
            raise ReadTimeoutError(endpoint_url="moto")
        return reply

    def _invoke(self, event, overlapping=False):
        """An invocation that overlaps another step takes no time, and does not stand by for the computer."""
        aws = copy.copy(self.aws)
        aws.timing = (
            replace(self.timing, check_in=0) if overlapping else replace(self.timing, poll=min(15, self.timing.poll))
        )
        self.invocations += 1
        try:
            with suppress(Died, ClientError, ReadTimeoutError):
                invoke(aws, self.controller_store, Event.model_validate_json(event))
        finally:
            self.invocations -= 1

    def _maybe_die(self):
        if self.invocations:
            if self.random.random() < self.faults.function_death / 2:
                raise Died
            return
        self.is_dead = self.is_dead or self.random.random() < self.faults.death / 2
        if self.is_dead:
            raise Died

    def cancel(self):
        self.cancelled_at = self.now
        request_cancel(self.store)

    def pending(self):
        return [task for number in range(self.trials) if not self.finished[task := f"trial-{number}"]]

    def finish(self, task):
        """As pruned, which leaves no winner to test."""
        self.finished[task] += 1
        record = {"group": 0, "params": {}, "recipe": resolved(), "started": 0, "threads": 1}
        self.sweep.save(Trial(number=int(task.removeprefix("trial-")), state="pruned", **record))

    def start_fleet(self):
        """Begin a run as the command does, as far as launching its instances."""
        cancels = CancelWatch(self.controller_store, self.controller_store, time.time())
        cloud = {"max_cost_usd": self.budget.dollars, "max_hours": self.budget.hours, "tags": {"cost": "a1"}}
        cloud |= {"instances": self.budget.instances, "instance_types": ["g6.xlarge", "g4dn.xlarge"]} | self.cloud
        inputs = copy.copy(self.inputs)
        inputs.spec = Spec(tiny(optimizer={"lr": {"log": [0.001, 0.1]}}, search={"trials": self.trials}, cloud=cloud))
        inputs.config = inputs.spec.config
        self.sweep = Sweep.begin(self.store, inputs.spec, inputs.data, {})
        cancels.sync_marker()
        sweep = Sweep(self.controller_store)
        return sweep, ClockedFleet(self, inputs, sweep)

    def supervisors(self):
        """Return a new run's supervisors, for a test that takes their steps itself."""
        _, fleet = self.start_fleet()
        for preparation in fleet.preparations().values():
            preparation()
        return [task.args[-1] for task in Ec2Fleet.supervisors(fleet).values()]

    def control(self):
        """Run the sweep, and run it again after each death. Returns how it ended."""
        for _ in range(12):
            try:
                return self._run()
            except Died:
                self.is_dead = False
                for _ in range(self.random.choice([0, 1, 3, 20])):
                    self.tick()
                if self.cancelled_at and self.store.get("sweep.json"):  # `cancel` itself releases the instances.
                    self.faults.death = 0
                    release_all(launch_context(self.sweep, self.aws, self.stack, print))
                if self.cancelled_at:
                    return "cancelled"
        self.faults.death = 0  # Each start reads the whole ledger, so at some length it could never get further.
        return self._run()

    def leave_to_function(self):
        """Prepare a run, as a computer would that is then lost. Returns the run's end once the function has stopped."""
        death, self.faults.death = self.faults.death, 0
        self.supervisors()
        self.faults.death = death
        return self.wait_for_function()

    def wait_for_function(self):
        while self.scheduled_runs():
            self.tick(self.timing.poll)
        records = RunRecords.latest(self.store)
        return records and records.ending()

    def scheduled_runs(self):
        return list(schedules_of(self.plain, self.stack, RUN_PREFIX))

    def _run(self):
        sweep, fleet = self.start_fleet()
        control(sweep, fleet, fleet.run_task, check=lambda: None)
        return "finished" if not self.pending() else "cancelled" if self.sweep.is_cancelled() else "budget"

    def tick(self, seconds=TICK):
        self.now += seconds
        assert self.now < 2e9 + 10**7, "the sweep never ends"
        self.world.tick()
        self.most_at_once = max(self.most_at_once, len(self.world.machines))
        self.volume_dollars += sum(volume["Size"] for volume in self.volumes()) * GIB_PRICE * seconds / 3600
        while self.due_events and not self.invocations:
            event = self.due_events.pop(0)
            if self.has_function:
                self.last_event = event
                self._invoke(event)

    def volumes(self):
        return [
            volume
            for volume in self.plain.each("ec2", "describe_volumes", "Volumes")
            if "spotsweep:volume" in tags_of(volume)
        ]

    def instances(self):
        return self.plain.instances()

    def launches(self):
        return Ledger(self.store).launches()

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
        instances = [instance["InstanceId"] for instance in reaper.instances(self.plain, self.stack)]
        volumes = [volume["VolumeId"] for volume in self.volumes()]
        return instances + volumes + list(deadman.armed(self.plain, self.stack)) + self.scheduled_runs()


def launches(simulation):
    return [launch for launch in simulation.launches() if launch.instance]


def boot(simulation):
    (supervisor,) = simulation.supervisors()
    while not any(launch.booted for launch in launches(simulation)[-1:] if not launch.stopped):
        supervisor.step()
        simulation.tick()
    return supervisor
