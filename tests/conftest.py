import ipaddress
import os
import socket
import sys

import pytest
from hypothesis import settings

for name in [name for name in os.environ if name.startswith(("AWS_", "MLFLOW_", "PREFECT_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # Where a client goes that was given no mock.
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    OPENBLAS_NUM_THREADS="1",  # Tests run side by side.
    MOTO_EC2_LOAD_DEFAULT_AMIS="false",
    ORT_DISABLE_TELEMETRY="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS="false",
)
settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    os.environ["SPOTSWEEP_HOME"] = str(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    connect = socket.socket.connect

    def guarded(self, address):
        assert self.family == socket.AF_UNIX or ipaddress.ip_address(address[0]).is_loopback, address
        return connect(self, address)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", guarded)
        yield


@pytest.fixture(autouse=True)
def denormals():
    """A worker that ran in this process has turned them off, and Hypothesis refuses to draw floats without them."""
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def prefect(home):
    """Keeps the home's Prefect server up, so that each command need not boot it."""
    from spotsweep_flows.servers.shared import service

    with service("prefect", home / "prefect") as url:
        yield f"{url}/api"


@pytest.fixture
def moto(tmp_path, monkeypatch):
    """A rehearsal of the test's own, which outlives the commands that use it."""
    from spotsweep_flows.access.accounts import RehearsalAccount

    monkeypatch.setenv("SPOTSWEEP_MOTO_HOME", str(tmp_path / "moto"))
    with RehearsalAccount().connect(stack="spotsweep") as aws:
        yield aws


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
