"""Recording AWS calls, and judging them by the template's policies, whose resources and conditions moto ignores."""

import ast
import json
from fnmatch import fnmatchcase

from spotsweep_aws.account import tags_of

# As sitecustomize.py. A controller's calls are seen at the strict layer, and a worker's in botocore.
RECORDER = """
import json, os, sys

def record(who, service, operation, request):
    with open(os.environ["RECORDED_CALLS"], "a") as file:
        print(json.dumps([who, service, operation, request], default=lambda _: None), file=file)

if "spotsweep_worker" in sys.orig_argv:
    from botocore.client import BaseClient
    call = BaseClient._make_api_call
    BaseClient._make_api_call = lambda c, *a: record("worker", c.meta.service_model.service_name, *a) or call(c, *a)
elif "spotsweep_flows" in sys.orig_argv:
    from spotsweep_aws.rehearsal.strict import Strict
    call = Strict.call
    Strict.call = lambda self, *a: record("controller", *a[:3]) or call(self, *a)
elif "spotsweep_flows.servers.shared" in sys.orig_argv and "moto" in sys.orig_argv:
    from spotsweep_aws.rehearsal.strict import Strict
    call = Strict.call
    Strict.call = lambda self, *a: record("function", *a[:3]) or call(self, *a)
"""
ARN = "arn:aws:{}:us-east-1:123456789012:{}"
POLICIES = {"worker": "work", "deployer": "deploy", "function": "supervise", "builder": "build", "scheduler": "remove"}
S3_ACTIONS = {"ListObjectsV2": "ListBucket", "HeadObject": "GetObject"}


def recording(folder):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(RECORDER)
    return {"PYTHONPATH": str(folder / "site"), "RECORDED_CALLS": str(folder / "calls.jsonl")}


def recorded(folder, who):
    return [call[1:] for call in map(json.loads, (folder / "calls.jsonl").read_text().splitlines()) if call[0] == who]


def permissions(aws, stack, service, operation, request):
    """Each action, resource and set of condition keys that a call is checked against, the implied ones included."""
    action = f"{service.replace('-', '')}:{S3_ACTIONS.get(operation, operation)}"
    ours = {"aws:ResourceTag/spotsweep:stack": stack.name}
    if service == "s3":
        yield action, f"arn:aws:s3:::{request['Bucket']}" + (f"/{request['Key']}" if "Key" in request else ""), {}
        if kms := {"GetObject": "kms:Decrypt", "PutObject": "kms:GenerateDataKey"}.get(operation):
            yield kms, stack.outputs["Key"], {}
    elif operation in ("RunInstances", "CreateVolume"):
        for tagging in request["TagSpecifications"]:
            resource = ARN.format("ec2", f"{tagging['ResourceType']}/new")
            yield action, resource, {f"aws:RequestTag/{key}": value for key, value in tags_of(tagging).items()}
            yield "ec2:CreateTags", resource, {"ec2:CreateAction": operation}
        for interface in request.get("NetworkInterfaces", []):
            others = [
                f"subnet/{interface['SubnetId']}",
                f"security-group/{interface['Groups'][0]}",
                "network-interface/new",
            ]
            yield from ((action, ARN.format("ec2", name), {}) for name in others)
            yield action, f"arn:aws:ec2:us-east-1::image/{request['ImageId']}", {}
            profile = aws.client("iam").get_instance_profile(
                InstanceProfileName=request["IamInstanceProfile"]["Arn"].split("/")[-1]
            )
            yield "iam:PassRole", profile["InstanceProfile"]["Roles"][0]["Arn"], {}
    elif service == "ec2" and not operation.startswith("Describe"):
        yield action, ARN.format("ec2", "volume/tagged-at-creation"), ours
    elif service == "scheduler" and "Name" in request:
        yield action, ARN.format("scheduler", f"schedule/default/{request['Name']}"), {}
        if "Target" in request:
            yield "iam:PassRole", request["Target"]["RoleArn"], {}
    elif service == "ssm":
        arn = ARN.format("ssm", f"parameter{request['Name']}")
        yield action, arn.replace("123456789012", "") if request["Name"].startswith("/aws/") else arn, {}
    elif service == "codebuild":
        project = request.get("projectName") or request["ids"][0].partition(":")[0]
        yield action, ARN.format("codebuild", f"project/{project}"), {}
    elif service == "logs":
        yield action, ARN.format("logs", f"log-group:{request['logGroupName']}"), {}
    elif service == "lambda":
        yield "lambda:InvokeFunction", request["FunctionName"], {}
    elif "repositoryName" in request:
        yield action, ARN.format("ecr", f"repository/{request['repositoryName']}"), {}
    elif service == "cloudformation":
        yield (
            action,
            aws.client("cloudformation").describe_stacks(StackName=request["StackName"])["Stacks"][0]["StackId"],
            {},
        )
    elif operation != "GetCallerIdentity":
        yield action, "*", {}


def statements(aws, stack, who):
    iam = aws.client("iam")
    if who == "controller":
        document = iam.get_policy_version(PolicyArn=stack.outputs["RunnerPolicy"], VersionId="v1")["PolicyVersion"][
            "Document"
        ]
    else:
        roles = [
            role["RoleName"] for role in iam.list_roles()["Roles"] if role["RoleName"].startswith(f"{stack.name}-")
        ]
        (role,) = (role for role in roles if POLICIES[who] in iam.list_role_policies(RoleName=role)["PolicyNames"])
        document = iam.get_role_policy(RoleName=role, PolicyName=POLICIES[who])["PolicyDocument"]
    return ast.literal_eval(str(document))["Statement"]  # moto gives a role's policy back as its repr.


def denied(aws, stack, who, calls):
    def listed(value):
        return value if isinstance(value, list) else [value]

    def applies(statement, action, resource, context):
        conditions = statement.get("Condition", {}).get("StringEquals", {})
        present = [key for key, is_null in statement.get("Condition", {}).get("Null", {}).items() if is_null == "false"]
        return (
            any(fnmatchcase(action, pattern) for pattern in listed(statement["Action"]))
            and any(fnmatchcase(resource, pattern) for pattern in listed(statement["Resource"]))
            and all(context.get(key) in listed(values) for key, values in conditions.items())
            and all(key in context for key in present)
        )

    policy = statements(aws, stack, who)
    needed = [each for call in calls for each in permissions(aws, stack, *call)]
    effects = [{statement["Effect"] for statement in policy if applies(statement, *each)} for each in needed]
    return {each[:2] for each, found in zip(needed, effects, strict=True) if found != {"Allow"}}
