"""Handing a secret to a sweep's workers without putting it in user data or in the sweep folder."""

from spotsweep_aws.account import Aws
from spotsweep_aws.errors import ignoring
from spotsweep_aws.stack import Stack


def put_secret(aws: Aws, stack: Stack, sweep_id: str, value: str) -> None:
    name = _name(stack.name, sweep_id)
    key = stack.outputs["Key"]
    aws.client("ssm").put_parameter(Name=name, Value=value, Type="SecureString", KeyId=key, Overwrite=True)


def get_secret(aws: Aws, stack: str, sweep_id: str) -> str:
    return aws.client("ssm").get_parameter(Name=_name(stack, sweep_id), WithDecryption=True)["Parameter"]["Value"]


def delete_secret(aws: Aws, stack: Stack, sweep_id: str) -> None:
    with ignoring("ParameterNotFound"):
        aws.client("ssm").delete_parameter(Name=_name(stack.name, sweep_id))


def _name(stack: str, sweep_id: str) -> str:
    return f"/spotsweep/{stack}/{sweep_id}"
