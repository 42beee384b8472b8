"""The rehearsal's server: moto, its buckets on disk, each instance's metadata, and the world that runs them."""

import logging
import os
import re
import shutil
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

from spotsweep_aws.account import Aws
from spotsweep_aws.ec2.runs import RUN_PREFIX
from spotsweep_aws.rehearsal.bucket import Buckets
from spotsweep_aws.rehearsal.connect import TIMING, connect, dummy_session
from spotsweep_aws.rehearsal.instance import Instance
from spotsweep_aws.rehearsal.world import World

IDLE_TICK_SECONDS = 2
CALLER_AND_SERVICE = re.compile(r"Credential=([^/]*)/[^/]*/[^/]*/([^/]*)|$")
STATE_CHANGE = re.compile(rb"<(AttachVolume|TerminateInstances|DeleteVolume)Response")
ACCESS_DENIED = "<Error><Code>AccessDenied</Code><Message>The bucket policy allows no other key</Message></Error>"

Handler = Callable[[Aws, str], None]  # The stack's function, which takes an event as JSON.


class Rehearsal:
    """A WSGI application that answers as AWS does, and as each instance's metadata service does."""

    def __init__(self, folder: Path, endpoint: str, worker_command: list[str], handler: Handler) -> None:
        self._handler = handler
        self._function_aws = connect(endpoint)
        self._invocations: dict[str, threading.Thread] = {}  # By event.
        self._endpoint = endpoint
        self._command = worker_command
        self._volumes = folder / "volumes"
        shutil.rmtree(self._volumes, ignore_errors=True)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._buckets = Buckets(folder / "buckets")
        self._aws = Aws(dummy_session(), TIMING, endpoint)
        self._world = World(self._aws, self._boot, self._invoke)
        self._instances: dict[str, Instance] = {}
        self._changed = threading.Event()
        self._one_at_a_time = threading.Lock()  # moto's conditional writes are not atomic.

    def __call__(self, environ: Any, start_response: Any) -> Any:
        request = Request(environ, shallow=True)
        if match := re.match(r"/rehearsal/([\w-]+)/(.*)", request.path):
            name, path = match.groups()
            response = self._metadata(request, self._instances.get(name), path)
        else:
            response = self._call_moto(request)
        return response(environ, start_response)

    def run_world(self) -> None:
        """Advance the world for ever: at once when something changes, and otherwise every few seconds."""
        while True:
            self._wait_for_change()
            try:
                self._world.tick()
                self._forget_deleted_volumes()
            except Exception:
                traceback.print_exc()

    def has_scheduled_runs(self) -> bool:
        """Whether the function is still to be invoked for any sweep."""
        names = self._aws.each("scheduler", "list_schedules", "Schedules[].Name")
        return any(name.partition(".")[2].startswith(RUN_PREFIX) for name in names)

    def _invoke(self, event: str) -> None:
        """Start the function, unless it is still at work: a busy computer cannot keep up with this short a period."""
        if event not in self._invocations or not self._invocations[event].is_alive():
            self._invocations[event] = threading.Thread(target=self._handler, args=[self._function_aws, event])
            self._invocations[event].start()

    def _call_moto(self, request: Request) -> Response:
        caller, service = CALLER_AND_SERVICE.findall(request.headers.get("Authorization", ""))[0]
        with self._one_at_a_time:
            if service == "s3":
                if self._buckets.names_another_key(request):
                    return Response(ACCESS_DENIED, status=403)
                self._buckets.load(request)
            response = Response.from_app(self._moto, request.environ, buffered=True)
            if service == "s3":
                self._buckets.save(request)
        if caller in self._instances and request.method == "PUT" and "/trials/" in request.path:
            self._instances[caller].began_a_trial()
        if service == "ec2" and STATE_CHANGE.search(response.data[:200]):
            self._changed.set()
        return response

    def _metadata(self, request: Request, instance: Instance | None, path: str) -> Response:
        if path == "latest/api/token" and request.method == "PUT":
            return Response("token")
        if request.headers.get("X-aws-ec2-metadata-token") != "token":
            return Response(status=401)
        has_notice = instance and instance.has_notice and path == "latest/meta-data/spot/instance-action"
        return Response('{"action": "terminate"}') if has_notice else Response(status=404)

    def _boot(self, name: str, tags: dict[str, str], volume: str) -> Instance:
        self._instances[name] = Instance(self._aws, self._endpoint, self._command, name, tags, self._volumes / volume)
        return self._instances[name]

    def _wait_for_change(self) -> None:
        for _ in range(10 * IDLE_TICK_SECONDS):
            if self._changed.wait(0.1) or any(self._instances[name].has_exited for name in self._world.machines):
                break
        self._changed.clear()

    def _forget_deleted_volumes(self) -> None:
        if folders := list(self._volumes.glob("vol-*")):
            existing = set(self._aws.each("ec2", "describe_volumes", "Volumes[].VolumeId"))
            for folder in folders:
                if folder.name not in existing:
                    shutil.rmtree(folder, ignore_errors=True)


def start(folder: Path, listener: int, worker_command: list[str], handler: Handler) -> Rehearsal:
    """Serve from other threads, on a socket that is already listening on loopback."""
    os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, lambda *call: rehearsal(*call), threaded=True, fd=listener)
    rehearsal = Rehearsal(folder, f"http://127.0.0.1:{server.socket.getsockname()[1]}", worker_command, handler)
    threading.Thread(target=rehearsal.run_world, daemon=True).start()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return rehearsal
