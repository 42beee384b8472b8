import os
from contextlib import nullcontext
from dataclasses import replace

import pytest
import yaml
from botocore.exceptions import ClientError
from botocore.stub import Stubber
from cfnlint.decode import cfn_yaml
from moto import mock_aws

from policy import denied
from spotsweep.errors import BadInput
from spotsweep_aws.account import Aws
from spotsweep_aws.errors import BadSetup, CloudError
from spotsweep_aws.kept import reusable_key
from spotsweep_aws.rehearsal.connect import dummy_session
from spotsweep_aws.rehearsal.strict import Strict, refuse
from spotsweep_aws.stack import REVISION, TEMPLATE, Stack, _new_parameters, deploy, destroy, find_stack
from spotsweep_flows.access.accounts import AwsAccount
from spotsweep_flows.backends.registry import get_backend
from spotsweep_flows.commands import stacks as commands
from support import inputs_of, write_spec

RESOURCES = cfn_yaml.load(TEMPLATE)["Resources"]


class CloudFormation(Strict):
    """Adds what moto lacks: a rollback that has failed, CI's role as the caller, and a change set's contents."""

    status = caller = None
    changes = ()

    def __init__(self, aws):
        super().__init__(aws)
        self.operations = []

    def call(self, service, operation, request, moto):
        self.operations.append(operation)
        return super().call(service, operation, request, moto)

    def sts_get_caller_identity(self, request, moto):
        return {"Arn": f"arn:aws:sts::123456789012:assumed-role/{self.caller}/session"}

    def cloudformation_describe_stacks(self, request, moto):
        (stack,) = moto("DescribeStacks", request)["Stacks"]
        return {"Stacks": [stack | {"StackStatus": self.status or stack["StackStatus"]}]}

    def cloudformation_update_stack(self, request, moto):
        if self.status == "UPDATE_ROLLBACK_FAILED":
            refuse("ValidationError", "Stack is in UPDATE_ROLLBACK_FAILED state and can not be updated.")
        self.status = "UPDATE_COMPLETE"

    def cloudformation_continue_update_rollback(self, request, moto):
        self.status = "UPDATE_ROLLBACK_COMPLETE"

    def cloudformation_describe_change_set(self, request, moto):
        changes = [
            {"ResourceChange": {"Action": "Modify", "LogicalResourceId": name, "Details": [{"Evaluation": how}]}}
            for name, how in self.changes
        ]
        return {"Status": "CREATE_COMPLETE", "Changes": changes}

    def cloudformation_create_change_set(self, request, moto):
        return {}

    cloudformation_delete_change_set = cloudformation_create_change_set


@pytest.fixture
def account(monkeypatch):
    """An empty account in memory, which the commands take for the real one."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    aws = Aws(dummy_session())
    aws.strict = CloudFormation(aws)
    aws.strict.install(aws.session)
    monkeypatch.setattr(AwsAccount, "connect", lambda *_: nullcontext(aws))
    with mock_aws():
        yield aws


@pytest.fixture
def stack_in_memory(account):
    return account, deploy(account, "spotsweep", {}, {})[0]


def buckets(aws):
    return [bucket["Name"] for bucket in aws.client("s3").list_buckets()["Buckets"]]


def of_type(kind):
    return {name: resource for name, resource in RESOURCES.items() if resource["Type"] == kind}


def described(status):
    stack = {"StackName": "s", "CreationTime": 0, "StackStatus": status, "Description": "spotsweep"}
    return {"Stacks": [stack | {"Parameters": [{"ParameterKey": "ZoneD", "ParameterValue": ""}]}]}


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
    assert {RESOURCES[name]["DeletionPolicy"] for name in ("Key", "Bucket", "OidcProvider")} == {"RetainExceptOnCreate"}
    assert all("PermissionsBoundary" in role["Properties"] for role in of_type("AWS::IAM::Role").values())
    for role, subject in (("RunRole", "RunSubject"), ("DeployRole", "DeploySubject")):
        (trust,) = RESOURCES[role]["Properties"]["AssumeRolePolicyDocument"]["Statement"]
        assert trust["Condition"]["StringEquals"]["token.actions.githubusercontent.com:sub"] == {"Ref": subject}


def test_a_stack_of_an_earlier_revision_asks_to_be_deployed_again():
    assert cfn_yaml.load(TEMPLATE)["Outputs"]["Revision"]["Value"] == str(REVISION)
    Stack("last", {"Revision": "2"}, {}, {}).check_revision()
    with pytest.raises(BadSetup, match="spotsweep deploy --stack old"):
        Stack("old", {}, {}, {}).check_revision()


def test_deploying_again_changes_nothing_and_two_stacks_share_nothing(moto):
    first, (second, _) = find_stack(moto, "spotsweep"), deploy(moto, "other", {"Network": "private"}, {"team": "a"})
    assert deploy(moto, "other", {}, {}) == (second, False)
    assert [key for key in first.outputs if first.outputs[key] == second.outputs[key]] == ["Revision"]
    subnets = list(moto.each("ec2", "describe_subnets", "Subnets", SubnetIds=first.outputs["Subnets"].split(",")))
    assert len({subnet["AvailabilityZone"] for subnet in subnets}) == 5  # The sixth has no GPU.
    own, _ = deploy(moto, "own", {"SubnetIds": subnets[0]["SubnetId"]}, {})
    assert (own.outputs["Subnets"], own.parameters["VpcId"]) == (subnets[0]["SubnetId"], subnets[0]["VpcId"])
    with pytest.raises(BadSetup, match="spotsweep deploy --stack missing"):
        find_stack(moto, "missing")
    upload = {"Bucket": first.outputs["Bucket"], "Key": "sweeps/a", "ServerSideEncryption": "aws:kms"}
    moto.client("s3").put_object(**upload, SSEKMSKeyId=first.outputs["Key"])
    with pytest.raises(ClientError, match="AccessDenied"):  # By the bucket's policy.
        moto.client("s3").put_object(**upload, SSEKMSKeyId=second.outputs["Key"])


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


def test_no_unquoted_colon_is_inside_brackets_or_braces():
    """CloudFormation's YAML parser has refused those."""
    depth = 0
    for token in yaml.scan(TEMPLATE.read_text()):
        depth += isinstance(token, yaml.FlowMappingStartToken | yaml.FlowSequenceStartToken)
        depth -= isinstance(token, yaml.FlowMappingEndToken | yaml.FlowSequenceEndToken)
        assert not (depth and isinstance(token, yaml.ScalarToken) and token.plain and ":" in token.value), token


def test_deploy_finishes_a_failed_rollback_and_adds_zones_after_those_of_an_earlier_stack(stack_in_memory):
    aws, stack = stack_in_memory
    aws.strict.status = "UPDATE_ROLLBACK_FAILED"
    assert deploy(aws, stack.name, {}, {})[1]
    earlier = {"Zones": "us-east-1f,us-east-1a,us-east-1c"}
    zones = _new_parameters(aws, stack.name, replace(stack, parameters=earlier), {})
    assert zones.pop("Zones") == earlier["Zones"] and sorted(zone[-1] for zone in zones.values()) == ["b", "d"]


def test_ci_previews_an_update_and_leaves_one_that_changes_iam_to_an_administrator(account):
    provider = account.client("iam").create_open_id_connect_provider(
        Url="https://token.actions.githubusercontent.com", ThumbprintList=[]
    )
    stack, _ = deploy(account, "ci", {"DeploySubject": "repo:a/b:environment:deploy"}, {})
    assert stack.parameters["OidcProviderArn"] == provider["OpenIDConnectProviderArn"]
    strict = account.strict
    strict.caller, strict.changes = stack.outputs["DeployRole"].rpartition("/")[2], [("RunnerPolicy", "Static")]
    with pytest.raises(BadSetup, match=r"changes RunnerPolicy, which CI may not.*deploy --stack ci"):
        deploy(account, "ci", {}, {})
    assert "UpdateStack" not in strict.operations
    strict.changes, strict.operations = [("Repository", "Static"), ("RunnerPolicy", "Dynamic")], []
    assert deploy(account, "ci", {}, {})[1]
    calls = [("cloudformation", name, {"StackName": "ci"}) for name in strict.operations if "ChangeSet" in name]
    assert len(calls) > 2 and denied(account, stack, "deployer", calls) == set()


def test_a_removed_stacks_key_is_used_again_and_its_bucket_can_be_deleted_later(stack_in_memory, capsys):
    aws, first = stack_in_memory
    key, kms = first.outputs["Key"], aws.client("kms")
    aws.client("s3").put_object(Bucket=first.outputs["Bucket"], Key="sweeps/a/sweep.json", Body=b"{}")
    aws.strict.iam_list_entities_for_policy = lambda *_: refuse("NoSuchEntity")  # As after a deletion that failed.
    commands.destroy()
    assert (
        buckets(aws) == [first.outputs["Bucket"]] and not kms.get_key_rotation_status(KeyId=key)["KeyRotationEnabled"]
    )
    second, _ = deploy(aws, "spotsweep", {}, {})
    assert (second.outputs["Key"], len(kms.list_keys()["Keys"])) == (key, 1)
    assert kms.get_key_rotation_status(KeyId=key)["KeyRotationEnabled"]
    with pytest.raises(BadInput, match=r"have left spotsweep-rehearsal-spotsweep\. Name one"):
        commands.destroy(delete_data=True, bucket=second.outputs["Bucket"])
    commands.destroy()
    with pytest.raises(BadInput, match="Name one with --bucket"):
        commands.destroy(delete_data=True)
    commands.destroy(delete_data=True, bucket=first.outputs["Bucket"])
    commands.destroy(delete_data=True)
    assert buckets(aws) == [] and f"--key-id {key}" in capsys.readouterr().out
    assert kms.describe_key(KeyId=key)["KeyMetadata"]["KeyState"] == "Enabled"
    kms.schedule_key_deletion(KeyId=key)
    assert reusable_key(aws, "spotsweep") is None


def test_destroy_with_its_data_and_not_while_it_would_take_githubs_provider_along(stack_in_memory):
    aws, stack = stack_in_memory
    earlier = replace(stack, outputs=stack.outputs | {"Revision": "2"}, parameters={"RunSubject": "repo:a/b:ref"})
    with pytest.raises(BadSetup, match=r"OIDC provider.*spotsweep deploy"):
        destroy(aws, earlier, delete_data=True)
    aws.client("s3").put_object(Bucket=stack.outputs["Bucket"], Key="sweeps/a/sweep.json", Body=b"{}")
    commands.destroy(delete_data=True)
    assert buckets(aws) == []


def test_destroy_deletes_nothing_while_the_bucket_holds_the_users_own_data(stack_in_memory):
    aws, stack = stack_in_memory
    for name in ("sweeps/a/sweep.json", "mlflow/1/model.onnx", "labels.csv"):
        aws.client("s3").put_object(Bucket=stack.outputs["Bucket"], Key=name, Body=b"{}")
    with pytest.raises(BadSetup, match=r"also holds labels\.csv, mlflow/, which"):
        destroy(aws, stack, delete_data=True)
    assert aws.client("s3").list_objects_v2(Bucket=stack.outputs["Bucket"])["KeyCount"] == 3
    assert find_stack(aws, stack.name) == stack


def test_a_run_on_aws_encrypts_mlflows_uploads_with_the_key_unless_they_go_elsewhere(
    stack_in_memory, tmp_path, monkeypatch
):
    _, stack = stack_in_memory
    for endpoint, encrypts in (("http://minio.example.com:9000", False), ("", True)):
        monkeypatch.setattr(os, "environ", dict(os.environ) | {"MLFLOW_S3_ENDPOINT_URL": endpoint})
        with get_backend("aws").connect(inputs_of(write_spec(tmp_path)), None, None, 0):
            assert (stack.outputs["Key"] in os.environ.get("MLFLOW_S3_UPLOAD_EXTRA_ARGS", "")) == encrypts
