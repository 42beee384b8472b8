"""Packing our code and its libraries, for the image, for CodeBuild and for the function."""

import hashlib
import io
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from functools import partial
from importlib.resources import files
from pathlib import Path

from spotsweep.errors import SweepError
from spotsweep_aws.account import Aws
from spotsweep_aws.s3 import S3Store, cache_address
from spotsweep_aws.stack import Stack

Files = dict[str, bytes]  # By their paths in an archive.

PACKAGES = ("spotsweep", "spotsweep_aws", "spotsweep_worker")
CONSTRAINTS = Path(__file__).with_name("constraints.txt")
FUNCTION_PYTHON = "3.13"  # As in the template.
FUNCTION_LIBRARIES = ("boto3", "pydantic", "tenacity")  # Lambda's own boto3 can be many months older.
FUNCTION_SERVICES = ("ec2", "s3", "scheduler", "ssm")  # botocore's models of the others are most of its size.


def our_code() -> Files:
    """Return the packages that run in AWS, which are the same whether they come from a wheel or a checkout."""
    code = {}
    for package in PACKAGES:
        root = Path(str(files(package)))
        for path in [*root.rglob("*.py"), *root.glob("boot.sh")]:
            code[f"{package}/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    return code


def content_hash(contents: Files, *settings: str) -> str:
    return hashlib.sha256(as_tar(contents) + repr(settings).encode()).hexdigest()[:20]


def as_tar(contents: Files) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in sorted(contents.items()):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def as_zip(contents: Files) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, data in sorted(contents.items()):
            zipped.writestr(name, data)
    return archive.getvalue()


def upload_function(aws: Aws, stack: Stack, python: str = FUNCTION_PYTHON) -> list[str]:
    """Put the function's libraries and our code in the bucket unless they are there, and return their keys.

    Each run thus brings its own version of the code, which is the one that can read its sweep.
    """
    store = S3Store(cache_address(stack.outputs["Bucket"], "function"), aws)
    pins = content_hash({CONSTRAINTS.name: CONSTRAINTS.read_bytes()}, python, *FUNCTION_LIBRARIES, *FUNCTION_SERVICES)
    code = our_code()
    return [
        store.ensure(f"libraries-{pins}.zip", lambda: as_zip(_function_libraries(python))),
        store.ensure(f"code-{content_hash(code)}.zip", partial(as_zip, code)),
    ]


def _function_libraries(python: str) -> Files:
    """Download the libraries for Lambda's platform, which need not be this computer's."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder]
        command += ["--python-version", python, "--implementation", "cp", "--only-binary", ":all:"]
        command += ["--platform", "manylinux2014_x86_64", "--platform", "manylinux_2_28_x86_64"]
        command += ["--constraint", str(CONSTRAINTS), *FUNCTION_LIBRARIES]
        installed = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if installed.returncode:
            raise SweepError(f"pip could not download the function's libraries: {installed.stderr.strip()[-500:]}")
        paths = [path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file()]
        return {path.as_posix(): Path(folder, path).read_bytes() for path in paths if not _is_unused_service(path)}


def _is_unused_service(path: Path) -> bool:
    is_service = path.parts[:2] == ("botocore", "data") and len(path.parts) > 3
    return is_service and path.parts[2] not in FUNCTION_SERVICES
