"""Keeps moto's buckets on disk, since moto forgets everything when it stops."""

import threading
from pathlib import Path
from typing import Any

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from werkzeug import Request

from spotsweep_aws.rehearsal.strict import BUCKET_PREFIX


class Buckets:
    """Saves each object to disk before its write is answered, and loads it into moto when it is first asked for."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._backend: Any = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._unloaded = {path.relative_to(root).as_posix() for path in root.glob("[!.]*/**/*") if path.is_file()}

    def names_another_key(self, request: Request) -> bool:
        """Whether a write asks for other encryption than the stack's, which the policy that moto skips would deny."""
        bucket, _ = _bucket_and_key(request)
        if "x-amz-server-side-encryption" not in request.headers or not bucket.startswith(BUCKET_PREFIX):
            return False
        default = self._backend.get_bucket_encryption(bucket)["Rule"]["ApplyServerSideEncryptionByDefault"]
        return request.headers.get("x-amz-server-side-encryption-aws-kms-key-id") != default["KMSMasterKeyID"]

    def load(self, request: Request) -> None:
        """Load into moto the objects that a request may be about to read."""
        bucket, key = _bucket_and_key(request)
        if bucket not in self._backend.buckets:
            return
        prefix = f"{bucket}/{key or request.args.get('prefix', '')}"
        with self._lock:
            for name in [name for name in self._unloaded if name.startswith(prefix)]:
                self._backend.put_object(bucket, name.partition("/")[2], (self._root / name).read_bytes())
                self._unloaded.remove(name)

    def save(self, request: Request) -> None:
        """Bring the disk up to date with what a request has changed in moto."""
        bucket, key = _bucket_and_key(request)
        if request.method in ("GET", "HEAD") or "partNumber" in request.args or bucket not in self._backend.buckets:
            return
        with self._lock:
            if key:
                self._save_object(bucket, key)
            elif "delete" in request.args:  # The keys of a batch are in the body, so check them all.
                for saved_key in self._saved_keys(bucket):
                    self._save_object(bucket, saved_key)

    def _saved_keys(self, bucket: str) -> list[str]:
        folder = self._root / bucket
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def _save_object(self, bucket: str, key: str) -> None:
        path = self._root / bucket / key
        stored = self._backend.get_object(bucket, key)
        if ".." in key.split("/") or key.endswith("/") or key.startswith("/"):
            return
        if stored is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            staged = self._root / ".staged"
            staged.write_bytes(stored.value)
            staged.replace(path)


def _bucket_and_key(request: Request) -> tuple[str, str]:
    bucket, _, key = request.path.removeprefix("/").partition("/")
    return bucket, key
