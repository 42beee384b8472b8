from types import SimpleNamespace

import httpx
import pytest
from prefect.context import FlowRunContext

from spotsweep_flows.controller.prefect import Once, as_flow, despite_an_outage
from spotsweep_flows.servers.prefect_client import reporting_to
from support import ask_prefect


def test_work_that_ctrl_c_stopped_is_not_begun_again_when_prefect_is_down_too():
    begun = []

    def work():
        begun.append(1)
        raise KeyboardInterrupt

    once = Once(work)
    with despite_an_outage():
        try:
            once()
        finally:
            raise httpx.ConnectError("as Prefect reports the crash")
    with pytest.raises(KeyboardInterrupt):
        once()
    assert begun == [1]


def test_a_cancel_in_prefect_as_the_work_ends_does_not_leave_the_run_cancelling(prefect):
    def work():
        path = f"/flow_runs/{FlowRunContext.get().flow_run.id}"
        ask_prefect(prefect, f"{path}/set_state", {"state": {"type": "CANCELLING"}})
        return SimpleNamespace(status="finished", path=path)

    with reporting_to(prefect):
        result = as_flow("late", work, on_cancel=lambda: None)
    assert ask_prefect(prefect, result.path)["state_type"] == "CANCELLED"
