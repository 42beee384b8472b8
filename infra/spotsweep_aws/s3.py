"""A sweep folder, or any other, in S3."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import tenacity
from botocore.exceptions import ClientError, HTTPClientError, IncompleteReadError

from spotsweep_aws.account import Aws
from spotsweep_aws.errors import BadSetup, code_of, ignoring

CONFLICT_TRIES = 10
FRESH_DAYS = 15  # Half of the time for which the stack's bucket keeps prepared data.


def cache_address(bucket: str, name: str) -> str:
    """Return the address of a folder that can be made again, such as prepared data.

    Its prefix expires, so it is one where no user would keep images.
    """
    return f"s3://{bucket}/spotsweep-cache/{name}"


class S3Store:
    """Implements spotsweep's Store on an S3 prefix. Encryption is the bucket's default."""

    def __init__(self, url: str, aws: Aws | None = None) -> None:
        self.url = url.rstrip("/")
        self._aws = aws or Aws.connect()
        self.bucket, _, self._folder = self.url.removeprefix("s3://").partition("/")
        self._prefix = f"{self._folder}/" if self._folder else ""
        self._s3 = self._aws.client("s3")

    def get(self, key: str) -> bytes | None:
        with ignoring("NoSuchKey"):
            with suppress(HTTPClientError, IncompleteReadError):  # botocore does not retry a body that breaks off.
                return self._read(key)
            return self._read(key)
        return None

    def put(self, key: str, data: bytes) -> None:
        self._s3.put_object(Bucket=self.bucket, Key=self._prefix + key, Body=data)

    def create(self, key: str, data: bytes) -> bool:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: code_of(error) == "ConditionalRequestConflict"),
            stop=tenacity.stop_after_attempt(CONFLICT_TRIES),
            wait=lambda state: 0.05 * state.attempt_number,
            sleep=self._aws.timing.sleep,
            reraise=True,
        )
        try:
            retrying(self._s3.put_object, Bucket=self.bucket, Key=self._prefix + key, Body=data, IfNoneMatch="*")
        except ClientError as error:
            if code_of(error) != "PreconditionFailed":
                raise
            # If botocore had to retry, what we lost to may be our own first try.
            return bool(error.response["ResponseMetadata"].get("RetryAttempts")) and self.get(key) == data
        return True

    def list(self, folder: str) -> dict[str, str]:
        entries = self._entries(f"{self._prefix}{folder}/")
        return {entry["Key"].removeprefix(self._prefix): entry["ETag"] for entry in entries}

    def delete(self, key: str) -> None:
        self._s3.delete_object(Bucket=self.bucket, Key=self._prefix + key)

    def folders(self) -> tuple[str, ...]:
        """Return the addresses of the folders directly inside this one."""
        entries = self._entries(self._prefix, "CommonPrefixes", Delimiter="/")
        return tuple(f"s3://{self.bucket}/{entry['Prefix']}".rstrip("/") for entry in entries)

    def upload(self, folder: Path) -> None:
        """Upload the files that are missing or may soon expire. This folder must be named by its contents."""
        present = self._fresh_keys()
        for file in folder.iterdir():
            if file.name not in present:
                self._s3.upload_file(str(file), self.bucket, self._prefix + file.name)

    def ensure(self, key: str, make: Callable[[], bytes]) -> str:
        """Make and upload an object if it is missing or may soon expire, and return its key in the bucket."""
        if key not in self._fresh_keys():
            self.put(key, make())
        return self._prefix + key

    def download(self, folder: Path) -> None:
        """Make a local folder the same as this one, fetching only what has changed."""
        wanted = {}
        for entry in self._entries(self._prefix):
            name = PurePosixPath(entry["Key"].removeprefix(self._prefix))
            if not entry["Key"].endswith("/") and ".." not in name.parts and not name.is_absolute():
                wanted[folder / name] = entry
        if not wanted:
            raise BadSetup(f"There is nothing at {self.url}. Check the address.")
        for file in folder.rglob("*"):
            if file.is_file() and file not in wanted:
                file.unlink()
        with ThreadPoolExecutor(16) as threads:
            tuple(threads.map(self._download, wanted, wanted.values()))

    def fetch(self, cache: Path) -> Path:
        """Return a local copy of what the address names, be it a folder or one object."""
        first: dict[str, Any] = next(self._entries(self._folder, PaginationConfig={"MaxItems": 1}), {})
        if first.get("Key") != self._folder:
            self.download(cache)
            return cache
        parent, _, name = self.url.rpartition("/")
        if name.lower().endswith(
            (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".xlsx", ".xlsm")
        ):  # Its images lie beside it.
            S3Store(parent, self._aws).download(cache)
        else:
            self._download(cache / name, first)
        return cache / name

    def _fresh_keys(self) -> set[str]:
        since = self._aws.timing.now() - FRESH_DAYS * 86400
        fresh = [entry for entry in self._entries(self._prefix) if entry["LastModified"].timestamp() > since]
        return {entry["Key"].removeprefix(self._prefix) for entry in fresh}

    def _read(self, key: str) -> bytes:
        return self._s3.get_object(Bucket=self.bucket, Key=self._prefix + key)["Body"].read()

    def _entries(self, prefix: str, part: str = "Contents", **request: Any) -> Iterator[dict[str, Any]]:
        return self._aws.each("s3", "list_objects_v2", part, Bucket=self.bucket, Prefix=prefix, **request)

    def _download(self, file: Path, entry: dict[str, Any]) -> None:
        # The file's time stands for the object's version. The ETag tells apart two writes within a second.
        seconds = int(entry["LastModified"].timestamp())
        microseconds = int(entry["ETag"].strip('"')[:4], 16)
        version = seconds * 10**9 + microseconds * 1000
        if file.exists() and file.stat().st_size == entry["Size"] and file.stat().st_mtime_ns == version:
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        self._s3.download_file(self.bucket, entry["Key"], str(file))
        os.utime(file, ns=(version, version))
