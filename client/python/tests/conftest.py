import fcntl
import os
import runpy
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from servers import Relay, Server

import optstate

PROJECT = Path(__file__).parent.parent

# One thread gives the same bits in every process, and is faster on models this small.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(scope="session", autouse=True)
def binary():
    """Builds the server from this checkout."""
    with open(PROJECT / "hatch_build.py") as script:
        fcntl.flock(script, fcntl.LOCK_EX)  # Each of pytest's processes comes here.
        runpy.run_path(script.name)["build_server"](PROJECT)


@pytest.fixture(scope="session")
def shared_server(binary, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("shared") / "data")
    yield server
    server.kill()


@pytest.fixture
def client(shared_server):
    with optstate.connect(shared_server.address) as client:
        yield client


@pytest.fixture
def name():
    """A session name that no other test uses."""
    return "run-" + uuid.uuid4().hex[:8]


@pytest.fixture
def server(tmp_path):
    """A server of the test's own, to kill and restart."""
    server = Server(tmp_path / "data")
    yield server
    server.kill()


@pytest.fixture
def direct(server):
    with optstate.connect(server.address, retry_for=20) as client:
        yield client


@pytest.fixture
def relay(server):
    relay = Relay(server)
    yield relay
    relay.close()


@pytest.fixture
def relayed(relay):
    with optstate.connect(relay.address, retry_for=20) as client:
        yield client


@pytest.fixture
def background():
    """Runs a call on another thread, and returns its future."""
    pool = ThreadPoolExecutor(8)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def make(client, name):
    from models import maker

    return maker(client, name)


@pytest.fixture
def join(client, name):
    from diloco_workers import joiner

    return joiner(client, name)
