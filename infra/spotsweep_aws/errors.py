"""What can go wrong on AWS, sorted by what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager

from botocore import exceptions
from botocore.exceptions import ClientError

THROTTLED = {"RequestLimitExceeded", "Throttling", "ThrottlingException", "SlowDown", "RequestTimeout"}
EXPIRED = {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "InvalidClientTokenId", "TokenRefreshRequired"}
LOGGED_OUT = (
    exceptions.NoCredentialsError,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
    exceptions.LoginError,
    exceptions.CredentialRetrievalError,
)


class CloudError(Exception):
    """Something failed on AWS, and trying again will not help. The message gives the cause."""

    exit_code = 1


class BadSetup(CloudError):
    """The account, the stack or the `cloud` section is not ready. The message gives the fix."""

    exit_code = 2


def code_of(error: BaseException) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, ClientError) else ""


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return code_of(error) in THROTTLED or status >= 500
    return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)


def is_new_role(error: BaseException) -> bool:
    """Whether the error may only mean that IAM has yet to propagate a role that `deploy` has just made."""
    return any(text in str(error) for text in ("Invalid IAM Instance Profile", "must allow AWS EventBridge Scheduler"))


def is_logged_out(error: BaseException) -> bool:
    refresh_failed = isinstance(error, RuntimeError) and "refreshed credentials are still expired" in str(error)
    return isinstance(error, LOGGED_OUT) or code_of(error) in EXPIRED or refresh_failed


@contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    """Suppress the AWS errors that have one of these codes."""
    try:
        yield
    except ClientError as error:
        if code_of(error) not in codes:
            raise
