import re

import pytest

from simulation import Faults, boot
from spotsweep.preflight.operations import Operations
from spotsweep.spec.spec import Spec
from spotsweep.state.records import Epoch, Trial
from spotsweep_aws.ec2.budget import Budget
from spotsweep_aws.ec2.offers import InstanceType, ranked_offers
from spotsweep_flows.backends import workload
from spotsweep_flows.backends.ec2_estimate import Estimate, forecast
from spotsweep_flows.backends.workload import Workload, sweep_workload
from support import inputs_of, resolved, tiny, write_spec

H200 = InstanceType("p5e", "x86_64", 16, "H200", 1, False, 1)
RESNET50 = Operations(8.17e9, 32.0e6, 159)


def dollars(line):
    return [float(amount) for amount in re.findall(r"\$(\d+\.\d+)", line)]


@pytest.fixture
def large_model(monkeypatch):
    """On the 16 training images, it has the work of a ResNet-50 on 1,600."""
    count = Operations(100 * RESNET50.flops, 100 * RESNET50.activations, RESNET50.layers)
    monkeypatch.setattr(workload, "count_operations", lambda recipes, *_, **__: [count] * len(recipes))


@pytest.mark.parametrize(
    ("count", "batch_size", "milliseconds"),
    [(Operations(15.7e6, 97_610, 19), 128, 0.6), (Operations(3.63e9, 7.48e6, 61), 32, 3.8), (RESNET50, 32, 9.6)],
)
def test_the_time_of_a_step_is_within_a_third_of_the_measured_one(count, batch_size, milliseconds):
    step = Workload(count.flops * batch_size, count.activations * batch_size, count.layers)
    assert 1000 * step.seconds_on(H200) == pytest.approx(milliseconds, rel=1 / 3)


def test_the_workload_follows_the_models_operations_and_survives_one_that_cannot_be_built(inputs, tmp_path):
    data = inputs.data.summary
    (tmp_path / "broken.py").write_text("def build(*_): raise ValueError")
    models = {"choice": [{"name": "mlp", "width": 16, "depth": 1}, {"name": "broken.py:build"}]}
    mixed = inputs_of(write_spec(tmp_path, model=models))
    assert not sweep_workload(mixed.spec, data, mixed.code)[1]
    spec = Spec(tiny(model=models["choice"][0], evaluate={"bagging": 3}))
    work, is_counted = sweep_workload(spec, data, mixed.code, cached_only=True)
    flops = 2 * (3 * 12 * 12 * 16 + 16 * 2)
    assert is_counted and work.flops == pytest.approx(flops * (data.totals().train + data.totals().val / 3) * 2 * 5)


def test_offers_are_ranked_by_the_price_of_the_work_and_the_estimate_warns_of_the_cap(simulate, inputs, large_model):
    simulation = simulate(Faults())
    best = {}
    for epochs in (1, 2_000):
        settings = [f"train.epochs={epochs}", "train.batch_size=16", "cloud.max_cost_usd=0.25"]
        estimate = Estimate(simulation.aws, inputs_of(inputs.path, *settings))
        offer = ranked_offers(simulation.aws, simulation.stack, estimate.shortlist)[0]
        best[offer.type] = estimate.describe(offer, [])
    assert list(best) == ["g4dn.xlarge", "g6.xlarge"]
    (short,), (long, warning, *_) = best.values()
    assert dollars(short)[1] < 0.25 < dollars(long)[0] < dollars(long)[1] and "That is rough" in long
    assert "cloud.max_cost_usd (0.25) will not suffice" in warning


def test_spot_only_leaves_no_on_demand_offer(simulate, inputs, large_model):
    simulation = simulate(Faults())
    shortlist = Estimate(simulation.aws, inputs_of(inputs.path, "cloud.spot_only=true")).shortlist
    assert {offer.market for offer in ranked_offers(simulation.aws, simulation.stack, shortlist)} == {"spot"}


@pytest.mark.parametrize(("epoch_seconds", "verdict"), [(10, None), (900, "max_cost_usd (0.5) will not suffice")])
def test_the_first_epoch_shows_whether_the_cap_will_suffice(simulate, epoch_seconds, verdict):
    simulation = simulate(Faults(), budget=Budget(0.5, 50, 1))
    boot(simulation)
    assert forecast(simulation.sweep, simulation.launches(), simulation.timing) == []
    epoch = Epoch(train_loss=1, val_loss=1, val_score=0.5, lr=0.1, seconds=epoch_seconds, time=0)
    record = {"group": 0, "params": {}, "recipe": resolved(train={"epochs": 10}), "started": 0, "threads": 1}
    simulation.sweep.save(Trial(number=0, curves=[[epoch]], **record))
    expected, *warnings = forecast(simulation.sweep, simulation.launches(), simulation.timing)
    low, high = dollars(expected)
    assert low <= simulation.bill() + 39 * epoch_seconds * 0.24 / 3600 <= high + 0.01
    assert verdict in warnings[0] if verdict else not warnings
