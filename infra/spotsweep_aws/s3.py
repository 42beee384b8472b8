"""A sweep folder, or any other, in S3."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from botocore.exceptions import ClientError, HTTPClientError, IncompleteReadError

from spotsweep_aws.account import Aws
from spotsweep_aws.errors import BadSetup, code_of, ignoring

CONFLICT_TRIES = 10
FRESH_DAYS = 15  # Half of the time for which the stack's bucket keeps prepared data.


def prepared_data(bucket: str, contents: str) -> str:
    """Under a prefix that expires, and where no user would therefore think to keep images."""
    return f"s3://{bucket}/spotsweep-cache/{contents}"


class S3Store:
    """Implements spotsweep's Store. Encryption is the bucket's default."""

    def __init__(self, url: str, aws: Aws | None = None) -> None:
        self.url, self._aws = url.rstrip("/"), aws or Aws.connect()
        self.bucket, _, self._folder = self.url.removeprefix("s3://").partition("/")
        self._prefix = f"{self._folder}/" if self._folder else ""
        self._s3 = self._aws.client("s3")

    def get(self, key: str) -> bytes | None:
        with ignoring("NoSuchKey"):
            with suppress(HTTPClientError, IncompleteReadError):  # botocore does not retry a body that breaks off.
                return self._read(key)
            return self._read(key)
        return None

    def _read(self, key: str) -> bytes:
        return self._s3.get_object(Bucket=self.bucket, Key=self._prefix + key)["Body"].read()

    def put(self, key: str, data: bytes) -> None:
        self._s3.put_object(Bucket=self.bucket, Key=self._prefix + key, Body=data)

    def create(self, key: str, data: bytes) -> bool:
        for tries_left in reversed(range(CONFLICT_TRIES)):
            try:
                self._s3.put_object(Bucket=self.bucket, Key=self._prefix + key, Body=data, IfNoneMatch="*")
                break
            except ClientError as error:
                if code_of(error) == "PreconditionFailed":
                    # If botocore had to retry, what we lost to may be our own first try.
                    return bool(error.response["ResponseMetadata"].get("RetryAttempts")) and self.get(key) == data
                if code_of(error) != "ConditionalRequestConflict" or not tries_left:
                    raise
                self._aws.timing.sleep(0.05 * (CONFLICT_TRIES - tries_left))
        return True

    def list(self, folder: str) -> dict[str, str]:
        objects = self._objects(f"{self._prefix}{folder}/")
        return {each["Key"].removeprefix(self._prefix): each["ETag"] for each in objects}

    def delete(self, key: str) -> None:
        self._s3.delete_object(Bucket=self.bucket, Key=self._prefix + key)

    def folders(self) -> tuple[str, ...]:
        found = self._objects(self._prefix, "CommonPrefixes", Delimiter="/")
        return tuple(f"s3://{self.bucket}/{each['Prefix']}".rstrip("/") for each in found)

    def upload(self, folder: Path) -> None:
        """Add the files that are missing, or that may soon expire. For folders that are named by their contents."""
        since = self._aws.timing.now() - FRESH_DAYS * 86400
        present = {each["Key"] for each in self._objects(self._prefix) if each["LastModified"].timestamp() > since}
        for file in folder.iterdir():
            if self._prefix + file.name not in present:
                self._s3.upload_file(str(file), self.bucket, self._prefix + file.name)

    def download(self, folder: Path) -> None:
        """Make a local folder the same as this one, fetching only what has changed."""
        wanted = {}
        for each in self._objects(self._prefix):
            name = PurePosixPath(each["Key"].removeprefix(self._prefix))
            if not each["Key"].endswith("/") and ".." not in name.parts and not name.is_absolute():
                wanted[folder / name] = each
        if not wanted:
            raise BadSetup(f"There is nothing at {self.url}. Check the address.")
        for file in folder.rglob("*"):
            if file.is_file() and file not in wanted:
                file.unlink()
        with ThreadPoolExecutor(16) as threads:
            tuple(threads.map(self._download, wanted, wanted.values()))

    def fetch(self, cache: Path) -> Path:
        """The local copy of what the address names, be it a folder or one object."""
        exact: dict[str, Any] = next(iter(self._objects(self._folder, PaginationConfig={"MaxItems": 1})), {})
        if exact.get("Key") != self._folder:
            self.download(cache)
            return cache
        parent, _, name = self.url.rpartition("/")
        if name.lower().endswith((".csv", ".tsv")):  # Its images lie beside it.
            S3Store(parent, self._aws).download(cache)
        else:
            self._download(cache / name, exact)
        return cache / name

    def _objects(self, prefix: str, part: str = "Contents", **request: Any) -> Any:
        return self._aws.each("s3", "list_objects_v2", part, Bucket=self.bucket, Prefix=prefix, **request)

    def _download(self, file: Path, listed: dict[str, Any]) -> None:
        # The file's time stands for the object's version. The ETag tells apart two writes within a second.
        version = int(listed["LastModified"].timestamp()) * 10**9 + int(listed["ETag"].strip('"')[:4], 16) * 1000
        if not (file.exists() and (file.stat().st_size, file.stat().st_mtime_ns) == (listed["Size"], version)):
            file.parent.mkdir(parents=True, exist_ok=True)
            self._s3.download_file(self.bucket, listed["Key"], str(file))
            os.utime(file, ns=(version, version))
