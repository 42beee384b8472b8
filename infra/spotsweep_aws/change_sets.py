"""Previewing an update that CI is about to make.

CI's role cannot change IAM or the network. An update that did would fail, and so might its rollback.
"""

import uuid
from typing import Any

from spotsweep_aws.account import Aws

CHANGEABLE_IN_CI = {"Bucket", "Repository"}


def changes_beyond_ci(aws: Aws, update: dict[str, Any]) -> list[str]:
    """Return the resources that these arguments of UpdateStack would change, and that CI's role may not."""
    cloudformation = aws.client("cloudformation")
    change_set = {"StackName": update["StackName"], "ChangeSetName": f"preview-{uuid.uuid4().hex}"}
    cloudformation.create_change_set(**(update | change_set))
    while cloudformation.describe_change_set(**change_set)["Status"] in ("CREATE_PENDING", "CREATE_IN_PROGRESS"):
        aws.timing.sleep(aws.timing.poll)
    changes = list(aws.each("cloudformation", "describe_change_set", "Changes[].ResourceChange", **change_set))
    cloudformation.delete_change_set(**change_set)
    return sorted(change["LogicalResourceId"] for change in changes if _is_beyond_ci(change))


def _is_beyond_ci(change: dict[str, Any]) -> bool:
    if change["Action"] != "Modify":
        return True
    # A dynamic change only means that the resource refers to one that is modified.
    is_modified = any(detail["Evaluation"] == "Static" for detail in change["Details"])
    return is_modified and change["LogicalResourceId"] not in CHANGEABLE_IN_CI
