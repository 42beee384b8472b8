import itertools
import os
import random
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import ClientError

from simulation import Faults, Memory, boot, launches
from spotsweep_aws.account import Aws, as_tags, tags_of
from spotsweep_aws.ec2 import reaper
from spotsweep_aws.ec2.budget import Budget, spending
from spotsweep_aws.ec2.launcher import Launcher
from spotsweep_aws.ec2.ledger import Launch, Ledger
from spotsweep_aws.errors import BadSetup, CloudError
from spotsweep_aws.rehearsal.connect import dummy_session
from spotsweep_flows.backends.ec2_fleet import release_all
from spotsweep_worker.work import launch_context

SCHEDULES = int(os.environ.get("FAULT_SCHEDULES", 12))


def run_function(simulation):
    """Returns or raises as `control` does."""
    end = simulation.leave_to_function()
    if end and end.reason == "failed":
        raise CloudError(end.message)
    return "finished" if not simulation.pending() else "cancelled" if simulation.cancelled_at else end.reason


@pytest.mark.parametrize("seed", range(SCHEDULES))
def test_any_faults_end_in_exactly_the_trials_within_the_cap_and_with_nothing_left(simulate, seed):
    pick, controllers = random.Random(seed).choice, ("computer", "function", "both")[seed % 3]
    faults = Faults(
        throttling=pick([0, 0.05]),
        lost_reply=pick([0, 0.05]),
        death=pick([0, 0.005, 0.02]),
        cancel=pick([0, 0, 0, 0.005]),
        reclaim=pick([0, 0.5, 0.7]),
        no_capacity=pick([0, 0.6]),
        lag=pick([0, 60]),
        hang=pick([0, 0, 0.5]),
        cancel_at=pick([None, None, None, pick(range(100))]),
        shutdown=pick([0, 360]),
        poweroff=pick([0, 0, 120]),
        spot_vcpus=pick([4, 64, 64]),
        quota_lag=pick([0, 480]),
        function_death=pick([0, 0.005, 0.02]),
        overlap=0.02 if controllers == "both" else 0,
    )
    budget = Budget(pick([0.3, 0.7, 10, 10, 10]), 5, pick([1, 1, 2, 3]))
    simulation = simulate(faults, seed, budget, trials=3)
    simulation.has_function = controllers != "computer"
    try:
        ending = run_function(simulation) if controllers == "function" else simulation.control()
    except CloudError as error:
        assert "made no progress" in str(error)
        reasons = [launch.end.reason for launch in launches(simulation) if launch.end]
        assert reasons.count("crashed") + reasons.count("lost") >= 3 or ("deadline" in reasons and budget.dollars < 1)
        ending = "stuck"
    assert set(simulation.finished.values()) <= {0, 1}
    if simulation.cancelled_at:
        assert ending == "cancelled" or not simulation.pending()
        assert all(launch.order.at <= simulation.cancelled_at for launch in simulation.launches())
    else:
        assert (
            ending == "finished" or (ending == "stuck" and faults.hang) or (ending == "budget" and budget.dollars < 1)
        )
    if simulation.has_function:
        simulation.wait_for_function()
    assert not reaper.instances(simulation.plain, simulation.stack)
    numbers = [tags_of(instance)["spotsweep:launch"] for instance in simulation.instances()]
    assert len(set(numbers)) == len(numbers)
    until = simulation.now + 12 * 3600
    while simulation.leftovers() and simulation.now < until:  # Volumes bill until their schedules fire.
        simulation.tick(1800 if simulation.volumes() else 4 * 3600)
    reaper.reap(simulation.plain, simulation.stack)
    assert simulation.leftovers() == []
    assert simulation.bill() <= budget.dollars


def test_a_launch_is_the_cheapest_spot_with_imdsv2_and_all_the_tags(simulate):
    simulation = simulate(Faults())
    assert (simulation.control(), simulation.leftovers()) == ("finished", [])
    (launch,), (instance,) = launches(simulation), simulation.instances()
    assert (launch.order.offer.market, instance["InstanceType"]) == ("spot", "g4dn.xlarge")
    assert launch.order.request["MetadataOptions"]["HttpTokens"] == "required"
    assert tags_of(instance).items() >= {"team": "vision", "cost": "a1", "spotsweep:stack": "spotsweep"}.items()
    assert spending([launch], simulation.now)["cost_usd"] == pytest.approx(simulation.bill(), rel=0.05)


def test_a_volume_is_deleted_though_its_instance_is_seen_terminated_long_after_the_work_ended(simulate):
    simulation = simulate(Faults(lag=60))
    boot(simulation)
    for _ in range(30):  # No controller is running.
        simulation.tick()
    assert (simulation.control(), simulation.leftovers()) == ("finished", [])


def test_without_spot_capacity_it_falls_back_to_on_demand(simulate):
    simulation = simulate(Faults())
    simulation.strict.refusal = lambda market, *_: "InsufficientInstanceCapacity" if market == "spot" else None
    assert (simulation.control(), [launch.order.offer.market for launch in launches(simulation)]) == (
        "finished",
        ["on-demand"],
    )


@pytest.mark.parametrize("changes_zone", [False, True])
def test_the_volume_is_reattached_in_its_zone_and_replaced_in_another(simulate, changes_zone):
    simulation = simulate(Faults(reclaim=1))
    boot(simulation)
    simulation.faults.reclaim, home = 0, launches(simulation)[0].order.offer.zone
    simulation.strict.refusal = lambda _, __, zone: "Unsupported" if changes_zone and zone == home else None
    assert (simulation.control(), simulation.leftovers()) == ("finished", [])
    first, second = launches(simulation)
    assert (first.end.reason, first.volume.new) == ("reclaimed", True)
    assert (second.volume.id != first.volume.id, second.volume.new) == (changes_zone, changes_zone)


@pytest.mark.parametrize("budget", [Budget(0.4, 5, 1), Budget(10, 0.5, 2)])
def test_a_budget_stops_the_sweep_and_a_larger_one_resumes_it(simulate, budget):
    simulation = simulate(Faults(), budget=budget, trials=30)
    assert (simulation.control(), simulation.leftovers()) == ("budget", [])
    assert (
        simulation.bill() <= budget.dollars and spending(launches(simulation), simulation.now)["hours"] <= budget.hours
    )
    simulation.trials = 31 - len(simulation.pending()) + budget.instances
    simulation.budget = Budget(10, 5, budget.instances)
    assert simulation.control() == "finished"


def test_aws_removes_everything_within_the_cap_when_the_controller_never_returns(simulate):
    simulation = simulate(Faults(), budget=Budget(0.5, 5, 1), trials=99)
    simulation.strict.refusal = lambda market, *_: "InsufficientInstanceCapacity" if market == "spot" else None
    boot(simulation)
    simulation.world._advance = lambda *_: None  # The machine hangs, its own timer included.
    for _ in range(100):
        simulation.tick(60)
    assert simulation.leftovers() == []
    assert 0.4 < simulation.bill() <= 0.5


def test_an_instance_that_fails_its_status_checks_is_replaced(simulate):
    simulation = simulate(Faults())
    boot(simulation)
    hung, since = launches(simulation)[0].instance, datetime.fromtimestamp(simulation.now, UTC)
    simulation.world.machines[hung].ending = lambda: None

    def status(request, moto):
        reply = moto("DescribeInstanceStatus", request)
        for entry in reply["InstanceStatuses"]:
            if entry["InstanceId"] == hung:
                entry["InstanceStatus"]["Details"] = [{"Status": "failed", "ImpairedSince": since}]
        return reply

    simulation.strict.ec2_describe_instance_status = status
    assert (simulation.control(), simulation.leftovers()) == ("finished", [])
    first, second = launches(simulation)
    assert (first.end.reason, second.volume.id) == ("crashed", first.volume.id)
    assert 300 < first.end.at - since.timestamp() < 450


@pytest.mark.parametrize(
    ("faults", "cause", "count"),
    [
        (Faults(no_capacity=1, refusal="VcpuLimitExceeded"), "L-3819A6DF.*L-DB2E81BA", 0),
        (Faults(no_capacity=1), "no g4dn.xlarge or g6.xlarge to give", 0),
        (Faults(errors={"RunInstances": "UnauthorizedOperation"}), "UnauthorizedOperation", 0),
        (Faults(ending="Client.InternalError"), "KMS", 1),
        (Faults(ending="Client.InstanceInitiatedShutdown"), "while booting.\nthe last words", 1),
    ],
)
def test_what_a_retry_cannot_cure_stops_with_its_cause(simulate, faults, cause, count):
    simulation = simulate(faults)
    with pytest.raises(CloudError, match=cause):
        simulation.control()
    assert (len(simulation.instances()), simulation.leftovers()) == (count, [])


def test_an_instance_that_cannot_be_given_its_schedule_is_terminated(simulate):
    simulation = simulate(Faults(errors={"CreateSchedule": "AccessDeniedException"}))
    with pytest.raises(ClientError, match="AccessDenied"):
        simulation.control()
    assert (len(simulation.instances()), simulation.leftovers()) == (1, [])


def test_expired_credentials_leave_the_instance_at_work(simulate):
    simulation = simulate(Faults())
    supervisor, simulation.faults.errors = boot(simulation), {"DescribeInstances": "RequestExpired"}
    with pytest.raises(ClientError, match="RequestExpired"):
        supervisor.step()
    simulation.faults.errors = {}
    assert (simulation.control(), len(simulation.instances())) == ("finished", 1)


def test_two_controllers_launch_one_instance(simulate):
    simulation = simulate(Faults(lag=60))
    supervisors = simulation.supervisors() + simulation.supervisors()
    while supervisors := [supervisor for supervisor in supervisors if not supervisor.step()]:
        simulation.tick()
    assert simulation.wait_for_function().reason == "over"
    assert (simulation.pending(), len(simulation.instances()), simulation.leftovers()) == ([], 1, [])


def test_stopping_terminates_the_instance_and_keeps_its_volume_for_the_resume(simulate):
    simulation = simulate(Faults())
    boot(simulation).stop()
    assert not reaper.instances(simulation.plain, simulation.stack)
    assert simulation.control() == "finished"
    assert len({launch.volume.id for launch in launches(simulation)}) == 1


def test_reap_touches_only_what_is_ours_and_overdue(simulate):
    simulation = simulate(Faults())
    boot(simulation)
    ec2, ours, others = simulation.plain.client("ec2"), simulation.leftovers(), []
    for tags in ({"spotsweep:stack": "other"}, {"Name": "spotsweep"}):
        tagging = [{"ResourceType": "instance", "Tags": as_tags(tags | {"spotsweep:deadline": "0"})}]
        others += ec2.run_instances(ImageId="ami-1", MinCount=1, MaxCount=1, TagSpecifications=tagging)["Instances"]
    assert (reaper.reap(simulation.plain, simulation.stack), simulation.leftovers()) == ([], ours)
    simulation.now += 10**5
    reaper.reap(simulation.plain, simulation.stack)
    assert simulation.leftovers() == simulation.scheduled_runs()
    assert sum(instance["State"]["Name"] == "running" for instance in simulation.instances()) == 2


def test_a_lack_of_capacity_costs_one_request_though_botocore_would_retry_it(simulate):
    simulation = simulate(Faults())
    boot(simulation)
    sent, session = [], dummy_session()

    def no_capacity(request, **_):
        sent.append(request)
        body = b"<Response><Errors><Error><Code>InsufficientInstanceCapacity</Code></Error></Errors></Response>"
        return AWSResponse(request.url, 500, {}, SimpleNamespace(stream=lambda: [body]))

    session.events.register_first("before-send.ec2.RunInstances", no_capacity)
    context = launch_context(simulation.sweep, Aws(session, simulation.timing), simulation.stack, print)
    context = replace(context, ledger=Ledger(Memory("elsewhere", {})))
    Launcher(context, 0, None).send(Launch(number=0, order=launches(simulation)[0].order))
    assert len(sent) == 1
    assert b"InsufficientInstanceCapacity" in context.ledger.folder.get("launches/0000/end.json")


def test_an_instance_that_hangs_in_silence_is_replaced_long_before_its_deadline(simulate):
    simulation = simulate(Faults())
    boot(simulation)
    simulation.world.machines[launches(simulation)[0].instance].ending = lambda: None
    assert (simulation.control(), simulation.leftovers()) == ("finished", [])
    first, _ = launches(simulation)
    assert "no heartbeat" in first.end.message and first.end.at - first.booted < 900


def test_a_controller_that_has_slept_does_not_take_that_for_a_hang(simulate):
    simulation = simulate(Faults())
    supervisor = boot(simulation)
    supervisor.step()
    simulation.now += 3600
    supervisor.step()
    assert not launches(simulation)[0].stopped


@pytest.mark.parametrize(
    ("reason", "cause", "count"),
    [
        ("drained", "exited with work left", 3),
        ("crashed", "crashed", 3),
        ("lost", "disappeared", 3),
        ("deadline", "budget ran out", 1),
    ],
)
def test_launches_that_get_no_further_stop_with_the_cause_and_most_of_the_budget(simulate, reason, cause, count):
    simulation = simulate(Faults(idle=reason), budget=Budget(0.4 if reason == "deadline" else 10, 5, 1))
    with pytest.raises(CloudError, match=f"no progress.*{cause}.*\nthe last words"):
        simulation.control()
    assert (len(simulation.instances()), simulation.leftovers()) == (count, [])
    assert simulation.bill() < simulation.budget.dollars / 2
    simulation.faults.idle, simulation.budget = None, Budget(10, 5, 1)
    assert simulation.control() == "finished"


def test_a_launch_that_the_budget_left_no_time_to_work_is_a_budget_stop(simulate):
    simulation = simulate(Faults(idle="deadline"), budget=Budget(0.16, 5, 1))
    assert (simulation.control(), len(simulation.instances())) == ("budget", 1)


def test_reclaims_and_crashes_between_which_the_sweep_gets_further_do_not_stop_it(simulate):
    simulation = simulate(Faults(idle="reclaimed"), trials=5)
    finish, tick = simulation.finish, simulation.world.tick

    def reclaim_four():
        if len(launches(simulation)) > 4 and simulation.faults.idle == "reclaimed":
            simulation.faults.idle = None
        if simulation.faults.idle == "crashed" and not simulation.world.machines:
            simulation.faults.idle = None
        tick()

    def finish_and_crash(task):
        finish(task)
        simulation.faults.idle = "crashed"

    simulation.finish, simulation.world.tick = finish_and_crash, reclaim_four
    assert simulation.control() == "finished"
    assert [launch.end.reason for launch in launches(simulation)] == ["reclaimed"] * 4 + ["crashed"] * 4 + ["drained"]


@pytest.mark.parametrize(("dollars", "at_once"), [(0.3, 1), (1, 3)])
def test_a_small_budget_runs_as_many_instances_as_it_can_usefully_pay_for(simulate, dollars, at_once):
    simulation = simulate(Faults(), budget=Budget(dollars, 5, 8), trials=8 if dollars == 1 else 4)
    assert (simulation.control(), simulation.most_at_once, simulation.leftovers()) == ("finished", at_once, [])
    assert simulation.bill() <= dollars


def test_a_cancel_at_any_call_before_the_first_request_launches_nothing_and_the_next_run_resumes(simulate):
    simulation = simulate(Faults(), trials=1)
    for call in itertools.count():
        simulation.calls, simulation.cancelled_at, simulation.faults.cancel_at = 0, None, call
        assert simulation.control() == "cancelled"
        if simulation.launches():
            break
    assert call > 20 and not any(launch.booted for launch in simulation.launches())
    simulation.cancelled_at = simulation.faults.cancel_at = None
    assert simulation.control() == "finished"


@pytest.mark.parametrize("poweroff", [0, 300])
def test_a_slow_shutdown_delays_neither_the_relaunch_nor_the_report(simulate, poweroff):
    simulation = simulate(Faults(shutdown=360, poweroff=poweroff, reclaim=1, notice=1), trials=3, poll=15)
    boot(simulation)
    simulation.faults.reclaim = 0
    assert simulation.control() == "finished"
    first, second = launches(simulation)
    assert (first.end.reason, second.end.reason) == ("reclaimed", "drained")
    assert second.order.at - first.exit.at <= 60 and second.booted - first.exit.at <= 120
    assert simulation.now - second.exit.at <= 60
    assert not reaper.instances(simulation.plain, simulation.stack)


def test_a_slow_shutdown_does_not_delay_a_cancel(simulate):
    simulation = simulate(Faults(shutdown=360), poll=10)
    boot(simulation)
    simulation.cancel()
    release_all(launch_context(simulation.sweep, simulation.aws, simulation.stack, print))
    assert launches(simulation)[0].end and simulation.now - simulation.cancelled_at <= 60


def test_a_reclaim_without_notice_waits_for_the_volume_that_has_the_checkpoints(simulate):
    simulation = simulate(Faults(shutdown=360, reclaim=1, notice=0), trials=3)
    boot(simulation)
    simulation.faults.reclaim = 0
    assert simulation.control() == "finished"
    assert len({launch.volume.id for launch in launches(simulation)}) == 1


@pytest.mark.parametrize(("quota_lag", "market"), [(480, "spot"), (10**5, "on-demand")])
def test_a_relaunch_waits_a_while_for_the_spot_quota_of_the_reclaimed_instance(simulate, quota_lag, market):
    simulation = simulate(Faults(reclaim=1, spot_vcpus=4, quota_lag=quota_lag), trials=3)
    boot(simulation)
    simulation.faults.reclaim = 0
    assert simulation.control() == "finished"
    first, second = launches(simulation)
    assert second.order.offer.market == market and second.order.at - first.end.at <= min(quota_lag, 900) + 180


@pytest.mark.parametrize(
    ("account", "cause"), [({"has_free_plan": True}, "free plan.*m7i-flex.large"), ({"spot_vcpus": 0}, "L-3819A6DF")]
)
def test_an_account_that_can_launch_nothing_is_told_so_before_the_image_is_pushed(simulate, account, cause):
    simulation = simulate(Faults(errors={"DescribeImages": "TheImageWasLookedFor"}))
    vars(simulation.strict).update(account)
    simulation.cloud = {"spot_only": True}
    with pytest.raises(BadSetup, match=cause):
        simulation.control()


def test_a_free_plan_that_cannot_be_read_is_explained_when_ec2_refuses(simulate):
    simulation = simulate(Faults(errors={"GetAccountPlanState": "AccessDeniedException"}))
    simulation.strict.has_free_plan = True
    with pytest.raises(BadSetup, match="free plan"):
        simulation.control()
