"""The key and the buckets that outlive a stack. Tags on the key say whose they were, so they can be found again."""

from collections.abc import Iterator
from dataclasses import dataclass

from spotsweep_aws.account import Aws, tags_of
from spotsweep_aws.errors import BadSetup, CloudError, ignoring

STACK_TAG = "spotsweep:kept"
BUCKET_TAG = "spotsweep:bucket:"  # With a bucket's name after it. Stacks that share a key leave a bucket each.
OUR_PREFIXES = ("sweeps/", "schedules/", "spotsweep-cache/")  # In a bucket.
UNUSABLE_KEY = ("AccessDeniedException", "DisabledException", "KMSInvalidStateException", "NotFoundException")


@dataclass(frozen=True)
class Kept:
    """A key that stacks of one name have left, and those of its buckets that still exist."""

    key: str
    buckets: list[str]


def mark(aws: Aws, stack: str, key: str, bucket: str) -> None:
    tags = {STACK_TAG: stack, BUCKET_TAG + bucket: ""}
    with ignoring(*UNUSABLE_KEY):
        aws.client("kms").tag_resource(KeyId=key, Tags=[{"TagKey": name, "TagValue": tags[name]} for name in tags])


def find_kept(aws: Aws, stack: str) -> Iterator[Kept]:
    request = {"ResourceTypeFilters": ["kms"], "TagFilters": [{"Key": STACK_TAG, "Values": [stack]}]}
    for key in aws.each("resourcegroupstaggingapi", "get_resources", "ResourceTagMappingList", **request):
        buckets = [name.removeprefix(BUCKET_TAG) for name in tags_of(key) if name.startswith(BUCKET_TAG)]
        yield Kept(key["ResourceARN"], [bucket for bucket in buckets if _exists(aws, bucket)])


def reusable_key(aws: Aws, stack: str) -> str | None:
    """Return a key that an earlier stack of this name has left, unless it is disabled or due to be deleted."""
    with ignoring(*UNUSABLE_KEY):
        for kept in find_kept(aws, stack):
            if aws.client("kms").describe_key(KeyId=kept.key)["KeyMetadata"]["KeyState"] == "Enabled":
                return kept.key
    return None


def set_rotation(aws: Aws, key: str, *, rotates: bool) -> None:
    """Turn a key's yearly rotation on or off. Each of its first two rotations adds $1 a month for good."""
    kms = aws.client("kms")
    with ignoring(*UNUSABLE_KEY):
        (kms.enable_key_rotation if rotates else kms.disable_key_rotation)(KeyId=key)


def check_no_other_data(aws: Aws, bucket: str) -> None:
    top = aws.each("s3", "list_objects_v2", "[CommonPrefixes[].Prefix, Contents[].Key][]", Bucket=bucket, Delimiter="/")
    if others := sorted(set(top) - set(OUR_PREFIXES)):
        raise BadSetup(
            f"--delete-data: s3://{bucket} also holds {', '.join(others[:5])}, which spotsweep did not write. "
            "Move or delete that first, or leave --delete-data out."
        )


def delete_bucket(aws: Aws, bucket: str) -> None:
    """Delete a bucket with its sweeps, unless it holds anything else."""
    check_no_other_data(aws, bucket)
    s3 = aws.client("s3")
    for prefix in OUR_PREFIXES:
        while objects := s3.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents"):
            keys = [{"Key": entry["Key"]} for entry in objects]
            reply = s3.delete_objects(Bucket=bucket, Delete={"Objects": keys})
            if errors := reply.get("Errors"):
                raise CloudError(f"The bucket {bucket} could not be emptied: {errors[0]['Message']}")
    s3.delete_bucket(Bucket=bucket)


def _exists(aws: Aws, bucket: str) -> bool:
    with ignoring("404", "403"):  # With 403, another account has since taken the name.
        aws.client("s3").head_bucket(Bucket=bucket)
        return True
    return False
