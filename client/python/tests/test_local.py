"""`optstate.local`, and the package as it is installed."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from servers import wait_until

import optstate

COUNT = """
import optstate, os, signal, sys
client = optstate.local(sys.argv[1])
s = client.create("run", {"w": 0.0}, rule="sgd", lr=1, resume=True)
s.step({"w": 1})
"""


def python(script, *arguments, executable=sys.executable, **options):
    command = [executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_a_killed_script_loses_its_server_and_nothing_else(tmp_path):
    script = COUNT + "print(s.step_count, client.address, flush=True); os.kill(os.getpid(), signal.SIGKILL)"
    for expected in ("1", "2"):
        count, address = python(script, tmp_path).stdout.split()
        assert count == expected
    wait_until(lambda: not Path(address.removeprefix("unix:")).exists())


def test_ctrl_c_in_the_terminal_spares_the_server(tmp_path):
    script = """
signal.signal(signal.SIGINT, lambda *_: None)
server = client._connection.server.process
os.killpg(0, signal.SIGINT)
s.step({"w": 1})
print(s.step_count, server.poll())
"""
    done = python(COUNT + script, tmp_path, start_new_session=True)
    assert (done.stdout, done.stderr, done.returncode) == ("2 None\n", "", 0)


def test_a_forked_child_cannot_use_or_harm_the_client(tmp_path):
    script = """
if not os.fork():
    try:
        s.step({"w": 1})
    except optstate.Error as error:
        print(error)
    with optstate.connect(client.address) as own:
        print(own.open("run").step_count)
    sys.exit()
print(os.wait()[1], s.step({"w": 1}).step)
"""
    assert python(COUNT + script, tmp_path).stdout.splitlines() == [
        "a client does not survive fork; connect again",
        "1",
        "0 2",
    ]


def test_clients_share_a_private_server_that_comes_back(tmp_path):
    directory = tmp_path / "my runs" / ("long" * 40)
    with optstate.local(directory) as first:
        socket = Path(first.address.removeprefix("unix:"))
        assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
        s = first.create("run", {"w": 0.0}, rule="sgd", lr=1)
        with optstate.local(directory) as second:
            assert second.address == first.address
        s.step({"w": 1})
        os.kill(first._connection.server.process.pid, signal.SIGKILL)
        s.step({"w": 1})
        assert s.parameters["w"] == -2
    assert not socket.parent.exists()


def test_a_directory_that_cannot_be_served_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(optstate.Unavailable, match="file"):
        optstate.local(tmp_path / "file")


def test_importing_loads_no_library():
    assert python("import optstate, sys; print({'grpc', 'numpy', 'torch'} & set(sys.modules))").stdout == "set()\n"


def test_the_wheel_works_outside_the_checkout(tmp_path):
    uv, environment = Path(sys.executable).with_name("uv"), tmp_path / "environment"
    subprocess.run([uv, "build", "-q", "--wheel", Path(__file__).parent.parent, "-o", tmp_path], check=True)
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, environment], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", environment, *tmp_path.glob("*.whl")], check=True)
    script = COUNT + "print(s.parameters['w'], optstate.__file__.startswith(sys.prefix))"
    done = python(script, "runs", executable=environment / "bin/python", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("-1.0 True\n", "")
    assert "serve" in subprocess.check_output([environment / "bin/optstate", "--help"], text=True)
