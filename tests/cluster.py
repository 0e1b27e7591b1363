"""Hosts as real processes, and an S3 emulator, all on loopback."""

import contextlib
import inspect
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest
from support import ROOT


@contextlib.contextmanager
def started(command, count=2, devices=1, **variables):
    """The same command on each host. Each has a cache and a working folder of its own, as on a pod."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = []
    try:
        for index in range(count):
            home = Path(f"host{index}").resolve()
            home.mkdir(exist_ok=True)
            environment = os.environ | {
                "JAXFORMER_HOSTS": str(count),
                "JAXFORMER_HOST": str(index),
                "JAXFORMER_COORDINATOR": address,
                "JAXFORMER_CACHE": str(home / "cache"),
                "JAX_NUM_CPU_DEVICES": str(devices),
                "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
            }
            with open(f"host{index}.out", "w") as out, open(f"host{index}.err", "w") as err:
                hosts.append(subprocess.Popen(command, cwd=home, env=environment | variables, stdout=out, stderr=err))
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def output(index, stream="err"):
    return Path(f"host{index}.{stream}").read_text()


def finish(hosts):
    return [host.wait(timeout=300) for host in hosts]


def wait_until(ready, hosts):
    deadline = time.monotonic() + 300
    while not ready():
        if any(host.poll() is not None for host in hosts) or time.monotonic() > deadline:
            pytest.fail(f"it never got there: {[file.read_text() for file in Path().glob('*.err')]}")
        time.sleep(0.02)


def calling(function, *arguments):
    """A command that calls a test file's function with the host's index, and writes what that returns."""
    code = (
        f"import json, os, runpy; function = runpy.run_path({inspect.getfile(function)!r})[{function.__name__!r}];"
        f"json.dump(function(int(os.environ['JAXFORMER_HOST']), *{arguments!r}), open('returned.json', 'w'))"
    )
    return [sys.executable, "-c", code]


def on_hosts(function, *arguments, **options):
    """What the function returns on each host."""
    with started(calling(function, *arguments), **options) as hosts:
        assert set(finish(hosts)) == {0}, [output(index)[-3000:] for index in range(len(hosts))]
    return [json.loads(Path(f"host{index}/returned.json").read_text()) for index in range(len(hosts))]


class Emulator:
    """moto's S3, with a record of the requests. Like the real one it has no append, rename or lock."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests, self.refuses = [], lambda method, path: False
        self._app, self._lock = create_backend_app("s3"), threading.Lock()
        server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def _serve(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        with self._lock:  # moto may close an object that another thread is reading.
            self.requests.append((method, path))
            if self.refuses(method, path):
                respond("403 Forbidden", [("Content-Type", "application/xml"), ("Connection", "close")])
                return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
            return list(self._app(request, respond))

    def read(self, ending):
        """The objects with that ending that have been fetched."""
        return [path for method, path in self.requests if method == "GET" and path.endswith(ending)]


_emulators = []  # One for all tests, because s3fs keeps its first connection.


def new_bucket(monkeypatch):
    """The emulator and the URL of an empty bucket in it. This process and its children then know no other S3."""
    _emulators[:] = _emulators or [Emulator()]
    (emulator,) = _emulators
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in emulator.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("JAXFORMER_CACHE", str(Path("cache").resolve()))
    monkeypatch.setattr(emulator, "refuses", lambda method, path: False)
    name = f"test-{uuid.uuid4().hex[:8]}"
    assert emulator._app.test_client().put(f"/{name}").status_code == 200
    emulator.requests.clear()
    return emulator, f"s3://{name}"
