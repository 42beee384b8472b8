"""The stack's function, in the simulation."""

from dataclasses import replace

import pytest
from botocore.exceptions import ClientError

from policy import denied
from simulation import Faults, boot, launches
from spotsweep_aws.ec2 import reaper
from spotsweep_aws.ec2.budget import Budget, cost
from spotsweep_aws.ec2.ledger import End, Launch, Ledger, fact_key
from spotsweep_aws.ec2.runs import RunRecords
from spotsweep_aws.rehearsal.strict import refuse
from spotsweep_flows.backends.ec2_fleet import release_all
from spotsweep_flows.backends.ec2_function import describe_supervision
from spotsweep_flows.controller.supervise import control, detach
from spotsweep_worker.work import launch_context


def supervision(simulation):
    return describe_supervision(simulation.store, simulation.timing, 0, is_controlled_here=False)


def test_alone_it_replaces_a_reclaimed_instance_within_a_minute_and_its_policy_and_then_stops(simulate):
    simulation = simulate(Faults(shutdown=360, reclaim=1, notice=1), trials=3, poll=15)
    boot(simulation)
    simulation.faults.reclaim = 0
    next(iter(simulation.world.machines.values()))._reclaim_at = simulation.now + 200
    assert simulation.wait_for_function().reason == "over"
    first, second = launches(simulation)
    assert first.end.reason == "reclaimed" and second.order.at - first.exit.at <= 60
    assert (simulation.pending(), simulation.leftovers()) == ([], [])
    assert simulation.now - second.exit.at < 360 + 180
    assert denied(simulation.plain, simulation.stack, "function", simulation.function_calls) == set()


@pytest.mark.parametrize(
    ("faults", "cause", "count"),
    [
        (Faults(ending="Client.InstanceInitiatedShutdown", function_death=0.02), "the last words", 3),
        (Faults(idle="crashed", function_death=0.02), "made no progress", 3),
        (Faults(no_capacity=1, refusal="VcpuLimitExceeded"), "L-3819A6DF", 0),
    ],
)
def test_alone_it_gives_up_after_a_few_launches_and_status_says_why(simulate, faults, cause, count):
    simulation = simulate(faults)
    assert simulation.leave_to_function().reason == "failed"
    assert len(simulation.instances()) <= count and simulation.leftovers() == []
    assert cause in supervision(simulation)


def test_alone_it_finds_a_hang_though_each_invocation_starts_afresh(simulate):
    simulation = simulate(Faults(), trials=1)
    boot(simulation)
    simulation.world.machines[launches(simulation)[0].instance].ending = lambda: None
    assert simulation.wait_for_function().reason == "over"
    first, _ = launches(simulation)
    assert "no heartbeat" in first.end.message and first.end.at - first.booted < 900


def test_it_stands_by_while_the_computer_supervises(simulate):
    simulation = simulate(Faults(), trials=2)
    assert simulation.control() == "finished"
    assert not RunRecords.latest(simulation.store).last_check_in("function").is_supervising
    assert (simulation.function_calls, simulation.leftovers()) == ([], [])


@pytest.mark.parametrize("operation", ["DescribeInstances", "RunInstances"])
def test_a_function_without_its_rights_does_not_harm_the_computers_run(simulate, operation):
    errors = {operation: "UnauthorizedOperation"}
    simulation = simulate(Faults(function_errors=errors, overlap=0.2, reclaim=1, notice=1), trials=3)
    boot(simulation)
    simulation.faults.reclaim = 0
    assert simulation.control() == "finished"
    assert [launch.end.reason for launch in launches(simulation)] == ["reclaimed", "drained"]


def test_it_does_not_replace_the_instance_that_ctrl_c_has_ended(simulate):
    simulation = simulate(Faults())
    _, fleet = simulation.start_fleet()
    for preparation in fleet.preparations().values():
        preparation()
    while not simulation.world.machines:
        simulation.tick()
    fleet.stop()
    assert simulation.wait_for_function().reason == "stopped"
    assert len(simulation.instances()) == 1 and not reaper.instances(simulation.plain, simulation.stack)
    assert len(simulation.volumes()) == 1


def test_a_later_run_takes_its_place_with_the_new_cap(simulate):
    simulation = simulate(Faults(), trials=99)
    boot(simulation)
    simulation.budget = Budget(0.2, 5, 1)
    assert simulation.leave_to_function().reason == "budget"
    assert simulation.bill() <= 0.2 and "cloud.max_cost_usd" in supervision(simulation)


def test_a_later_run_with_the_same_limits_ends_no_instance(simulate):
    simulation = simulate(Faults(), budget=Budget(10, 5, 4), trials=12)
    supervisors = simulation.supervisors()
    while len(simulation.world.machines) < 4:
        for supervisor in supervisors:
            supervisor.step()
        simulation.tick()
    assert simulation.control() == "finished"
    assert [launch.end.reason for launch in launches(simulation)] == ["drained"] * 4


@pytest.mark.parametrize("works", [True, False])
def test_detaching_waits_for_a_worker_and_for_a_step_of_the_function(simulate, works, capsys):
    simulation = simulate(Faults(function_errors={} if works else {"DescribeInstances": "UnauthorizedOperation"}))
    sweep, fleet = simulation.start_fleet()
    assert detach(sweep, fleet, fleet.run_task, check=lambda: None) == works
    assert launches(simulation)[0].booted and simulation.pending()
    if works:
        fleet.stop()
        assert "Lambda function is supervising" in supervision(simulation)
        assert simulation.wait_for_function().reason == "over"
    else:
        assert "UnauthorizedOperation" in capsys.readouterr().err
        control(sweep, fleet, fleet.run_task, check=lambda: None)
    assert (simulation.pending(), len(simulation.instances()), simulation.leftovers()) == ([], 1, [])


def test_a_function_that_gives_up_during_the_handover_is_not_left_alone(simulate):
    simulation = simulate(Faults(function_errors={"RunInstances": "UnauthorizedOperation"}, notice=1), trials=9)
    sweep, fleet = simulation.start_fleet()
    hand_over = fleet.hand_over

    def reclaimed_meanwhile():
        next(iter(simulation.world.machines.values()))._reclaim_at = simulation.now
        return hand_over()

    fleet.hand_over = reclaimed_meanwhile
    assert not detach(sweep, fleet, fleet.run_task, check=lambda: None)


def test_a_run_that_lifts_a_cancel_does_not_revive_the_earlier_runs_function(simulate):
    simulation = simulate(Faults(shutdown=360), trials=20, poll=10)
    sweep, fleet = simulation.start_fleet()
    assert detach(sweep, fleet, fleet.run_task, check=lambda: None)
    simulation.cancel()
    release_all(launch_context(simulation.sweep, simulation.aws, simulation.stack, print))
    simulation.start_fleet()[1].stop()  # As Ctrl-C during the push does.
    simulation.wait_for_function()
    assert (len(simulation.instances()), simulation.leftovers()) == (1, [])


def test_ctrl_c_that_cannot_reach_aws_says_that_the_function_goes_on(simulate, capsys):
    simulation = simulate(Faults())
    _, fleet = simulation.start_fleet()
    for preparation in fleet.preparations().values():
        preparation()
    simulation.controller_store.create = lambda *_: refuse("ExpiredToken")
    fleet.stop()
    assert "function goes on with the sweep" in capsys.readouterr().err


def test_an_invocation_does_not_read_the_earlier_launches_again(simulate):
    simulation = simulate(Faults(), trials=9)
    boot(simulation)
    while not simulation.store.get("supervisors/ledger.json"):
        simulation.tick()
    read, get = [], simulation.controller_store.get
    simulation.controller_store.get = lambda key: read.append(key) or get(key)
    assert simulation.wait_for_function().reason == "over" and fact_key(0, "order") not in read


def test_an_instance_can_write_only_its_own_facts_and_can_prune_logits(simulate):
    simulation = simulate(Faults())

    def is_allowed(operation, key):
        request = {"Bucket": simulation.stack.outputs["Bucket"], "Key": f"sweeps/name/id/{key}"}
        return not denied(simulation.plain, simulation.stack, "worker", [("s3", operation, request)])

    facts = Launch.model_fields.keys() - {"number"}
    assert {fact for fact in facts if is_allowed("PutObject", fact_key(0, fact))} == {"booted", "exit"}
    assert is_allowed("DeleteObject", "logits/00001.safetensors") and not is_allowed(
        "PutObject", "supervisors/run.json"
    )


def test_a_stack_of_the_earlier_version_runs_sweeps_without_it_and_says_how_to_get_it(simulate, capsys):
    simulation = simulate(Faults(), trials=1)
    simulation.supervisors()  # It pushes the image.
    reaper.stop_functions(simulation.plain, simulation.stack)
    outputs = {key: value for key, value in simulation.stack.outputs.items() if key not in ("Supervisor", "Builder")}
    simulation.stack = replace(simulation.stack, outputs=outputs | {"Revision": "2"})
    simulation.faults.errors = {"GetAccountPlanState": "AccessDeniedException"}
    assert (simulation.control(), simulation.last_event, simulation.leftovers()) == ("finished", None, [])
    assert "run `spotsweep deploy --stack spotsweep`" in capsys.readouterr().err


def test_an_instance_whose_request_was_refused_to_the_other_controller_is_terminated_and_charged(simulate):
    simulation = simulate(Faults(), trials=1)
    run_instances = simulation.strict.ec2_run_instances

    def refused_meanwhile(request, moto):
        Ledger(simulation.store).record(0, "end", End(at=simulation.now, reason="refused", message="Unsupported"))
        return run_instances(request, moto)

    simulation.strict.ec2_run_instances = refused_meanwhile
    assert (simulation.control(), simulation.leftovers()) == ("finished", [])
    stray, _ = launches(simulation)
    assert stray.stopped.at - stray.order.at <= 60 and cost(stray, simulation.now) > 0


def test_other_instances_wait_for_the_probes_through_an_outage_of_s3(simulate):
    sweep, fleet = simulate(Faults()).start_fleet()
    fleet._active_slots = {0, 1}
    sweep.is_probing = lambda: refuse("ServiceUnavailable", status=503)
    assert fleet._waits_for_probes(1) and not fleet._waits_for_probes(0)
    sweep.is_probing = lambda: refuse("AccessDenied", status=403)
    with pytest.raises(ClientError, match="AccessDenied"):
        fleet._waits_for_probes(1)
    fleet._active_slots = {1}  # The first supervisor has had enough of the outage.
    assert not fleet._waits_for_probes(1)
