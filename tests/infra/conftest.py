import pytest
from moto import mock_aws

from simulation import Simulation, deployed
from spotsweep_aws.ec2 import reaper
from support import inputs_of, write_photos, write_spec


@pytest.fixture(scope="module")
def stack():
    with pytest.MonkeyPatch.context() as patch, mock_aws():
        patch.delenv("AWS_ENDPOINT_URL")
        yield deployed()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    photos = write_photos(tmp_path_factory.mktemp("photos"))
    inputs = inputs_of(write_spec(tmp_path_factory.mktemp("spec"), data={"source": str(photos)}))
    assert inputs.data  # Decoded once, for every copy.
    return inputs


@pytest.fixture
def simulate(stack, inputs):
    made = []
    yield lambda *arguments, **settings: made.append(Simulation(stack, inputs, *arguments, **settings)) or made[-1]
    for simulation in made:  # So that one failure does not fail the tests after it.
        simulation.has_function = False
        simulation.tick(10**6)
        reaper.reap(simulation.plain, stack, all_volumes=True)
