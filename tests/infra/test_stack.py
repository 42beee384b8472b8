import os
from contextlib import nullcontext

import pytest
from botocore.stub import Stubber
from cfnlint.decode import cfn_yaml
from moto import mock_aws

from simulation import deployed
from spotsweep_aws.account import Aws
from spotsweep_aws.errors import BadSetup, CloudError
from spotsweep_aws.rehearsal.connect import dummy_session
from spotsweep_aws.stack import REVISION, TEMPLATE, Stack, deploy, destroy, find_stack
from spotsweep_flows.access.accounts import AwsAccount
from spotsweep_flows.backends.registry import get_backend
from support import inputs_of, write_spec

RESOURCES = cfn_yaml.load(TEMPLATE)["Resources"]


@pytest.fixture
def stack_in_memory(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with mock_aws():
        yield Aws(dummy_session()), deployed()


def of_type(kind):
    return {name: resource for name, resource in RESOURCES.items() if resource["Type"] == kind}


def described(status):
    stack = {"StackName": "s", "CreationTime": 0, "StackStatus": status, "Description": "spotsweep"}
    return {"Stacks": [stack | {"Parameters": [{"ParameterKey": "Zones", "ParameterValue": "a,b,c"}]}]}


def test_the_template_keeps_its_security_promises():
    """Checked on the template, since moto drops many of these settings."""
    assert len(TEMPLATE.read_bytes()) <= 51_200
    assert "SecurityGroupIngress" not in RESOURCES["WorkerGroup"]["Properties"]
    assert not of_type("AWS::EC2::NatGateway")
    assert all(
        each["Condition"] == "Private"
        for each in of_type("AWS::EC2::VPCEndpoint").values()
        if each["Properties"]["VpcEndpointType"] != "Gateway"
    )
    assert RESOURCES["Key"]["Properties"]["EnableKeyRotation"]
    assert all("'Key', 'Arn'" in str(RESOURCES[name]) for name in ("Bucket", "Repository"))
    assert {RESOURCES[name]["DeletionPolicy"] for name in ("Key", "Bucket")} == {"RetainExceptOnCreate"}
    assert all("PermissionsBoundary" in role["Properties"] for role in of_type("AWS::IAM::Role").values())
    for role, subject in (("RunRole", "RunSubject"), ("DeployRole", "DeploySubject")):
        (trust,) = RESOURCES[role]["Properties"]["AssumeRolePolicyDocument"]["Statement"]
        assert trust["Condition"]["StringEquals"]["token.actions.githubusercontent.com:sub"] == {"Ref": subject}


def test_a_stack_of_an_earlier_revision_asks_to_be_deployed_again():
    assert cfn_yaml.load(TEMPLATE)["Outputs"]["Revision"]["Value"] == str(REVISION)
    with pytest.raises(BadSetup, match="spotsweep deploy --stack old"):
        Stack("old", {}, {}, {}).check_revision()


def test_deploying_again_changes_nothing_and_two_stacks_share_nothing(moto):
    first, (second, _) = find_stack(moto, "spotsweep"), deploy(moto, "other", {"Network": "private"}, {"team": "a"})
    assert deploy(moto, "other", {}, {}) == (second, False)
    assert [key for key in first.outputs if first.outputs[key] == second.outputs[key]] == ["Revision"]
    subnets = list(moto.each("ec2", "describe_subnets", "Subnets", SubnetIds=first.outputs["Subnets"].split(",")))
    assert len({subnet["AvailabilityZone"] for subnet in subnets}) == 3
    own, _ = deploy(moto, "own", {"SubnetIds": subnets[0]["SubnetId"]}, {})
    assert (own.outputs["Subnets"], own.parameters["VpcId"]) == (subnets[0]["SubnetId"], subnets[0]["VpcId"])
    with pytest.raises(BadSetup, match="spotsweep deploy --stack missing"):
        find_stack(moto, "missing")


def test_a_failed_update_shows_its_first_cause():
    aws = Aws(dummy_session())
    events = [
        ("UPDATE_FAILED", "cancelled"),
        ("UPDATE_FAILED", "not authorized"),
        ("UPDATE_IN_PROGRESS", "User Initiated"),
        ("UPDATE_FAILED", "old"),
    ]
    common = {"StackId": "s", "EventId": "e", "StackName": "s", "Timestamp": 0, "LogicalResourceId": "Key"}
    with Stubber(aws.client("cloudformation")) as stubs:
        stubs.add_response("describe_stacks", described("CREATE_COMPLETE"))
        stubs.add_response("update_stack", {})
        stubs.add_response("describe_stacks", described("UPDATE_ROLLBACK_COMPLETE"))
        stubs.add_response(
            "describe_stack_events",
            {"StackEvents": [common | {"ResourceStatus": s, "ResourceStatusReason": r} for s, r in events]},
        )
        with pytest.raises(CloudError, match="Key: not authorized"):
            deploy(aws, "s", {}, {})


@pytest.mark.parametrize("delete_data", [False, True])
def test_destroy_keeps_the_bucket_unless_told_otherwise_and_the_key_always(moto, delete_data):
    stack = find_stack(moto, "spotsweep")
    moto.client("s3").put_object(Bucket=stack.outputs["Bucket"], Key="sweeps/a/sweep.json", Body=b"{}")
    key = moto.client("kms").create_key()["KeyMetadata"]["Arn"]  # moto cannot describe a stack's key.
    with Stubber(moto.client("cloudformation")) as stubs:  # Nor can it delete the VPC.
        stubs.add_response("delete_stack", {})
        stubs.add_client_error("describe_stacks", "ValidationError", "Stack with id spotsweep does not exist")
        destroy(moto, Stack("spotsweep", stack.outputs | {"Key": key}, {}, {}), delete_data=delete_data)
    assert bool(moto.client("s3").list_buckets()["Buckets"]) != delete_data
    assert moto.client("kms").describe_key(KeyId=key)["KeyMetadata"]["KeyState"] == "Enabled"


def test_destroy_deletes_nothing_while_the_bucket_holds_the_users_own_data(stack_in_memory):
    aws, stack = stack_in_memory
    for name in ("sweeps/a/sweep.json", "mlflow/1/model.onnx", "labels.csv"):
        aws.client("s3").put_object(Bucket=stack.outputs["Bucket"], Key=name, Body=b"{}")
    with pytest.raises(BadSetup, match=r"also holds labels\.csv, mlflow/, which"):
        destroy(aws, stack, delete_data=True)
    assert aws.client("s3").list_objects_v2(Bucket=stack.outputs["Bucket"])["KeyCount"] == 3
    assert find_stack(aws, stack.name) == stack


def test_a_run_on_aws_encrypts_mlflows_uploads_with_the_key(stack_in_memory, tmp_path, monkeypatch):
    aws, stack = stack_in_memory
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(AwsAccount, "connect", lambda *_: nullcontext(aws))
    with get_backend("aws").connect(inputs_of(write_spec(tmp_path)), None, None, 0):
        assert stack.outputs["Key"] in os.environ["MLFLOW_S3_UPLOAD_EXTRA_ARGS"]
