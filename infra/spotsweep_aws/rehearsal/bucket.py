"""Keeps moto's buckets on disk, since moto forgets everything when it stops."""

import threading
from pathlib import Path
from typing import Any

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from werkzeug import Request


class Buckets:
    """An object is on disk before its write is answered, and goes back into moto when it is first asked for."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, threading.Lock()
        self._backend: Any = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._unloaded = {path.relative_to(root).as_posix() for path in root.glob("[!.]*/**/*") if path.is_file()}

    def before(self, request: Request) -> None:
        bucket, key = _place(request)
        if bucket not in self._backend.buckets:
            return
        prefix = f"{bucket}/{key or request.args.get('prefix', '')}"
        with self._lock:
            for name in [name for name in self._unloaded if name.startswith(prefix)]:
                self._backend.put_object(bucket, name.partition("/")[2], (self._root / name).read_bytes())
                self._unloaded.remove(name)

    def after(self, request: Request) -> None:
        bucket, key = _place(request)
        if request.method in ("GET", "HEAD") or "partNumber" in request.args or bucket not in self._backend.buckets:
            return
        with self._lock:
            folder = self._root / bucket
            everything = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
            for name in [key] if key else list(everything) if "delete" in request.args else []:
                self._copy(bucket, name)

    def _copy(self, bucket: str, key: str) -> None:
        path, stored = self._root / bucket / key, self._backend.get_object(bucket, key)
        if ".." in key.split("/") or key.endswith("/") or key.startswith("/"):
            return
        if stored is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            (staged := self._root / ".staged").write_bytes(stored.value)
            staged.replace(path)


def _place(request: Request) -> tuple[str, str]:
    bucket, _, key = request.path.removeprefix("/").partition("/")
    return bucket, key
