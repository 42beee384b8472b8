import httpx
import pytest

from spotsweep_flows.recording import Once, despite_an_outage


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
