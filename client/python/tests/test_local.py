"""`optstate.local`, and the package as it is installed."""

import json
import os
import platform
import shutil
import signal
import stat
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from servers import wait_until

import optstate
from optstate import _binary

COUNT = """
import optstate, os, signal, sys
client = optstate.local(sys.argv[1])
s = client.create("run", {"w": 0.0}, rule="sgd", lr=1, resume=True)
s.step({"w": 1})
"""


def python(script, *arguments, executable=sys.executable, **options):
    command = [executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def isolated(setup):
    """The start of a command that runs in namespaces of its own, after a line of shell."""
    launcher = ["unshare", "--uts", "--mount", "sh", "-c", setup + ' && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("namespaces cannot be made here")
    return launcher


@contextmanager
def running(*command):
    """Yields a process and its first line, and kills it afterwards."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def training(directory, launcher=()):
    """A script that takes a step, prints its server's process id, and waits."""
    script = COUNT + "print(client._connection.server.pid, flush=True); input()"
    return running(*launcher, sys.executable, "-c", script, directory)


def command(*arguments):
    done = subprocess.run([_binary.PATH, *arguments], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def has_ended(pid):
    try:
        return ") Z" in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def steps_on_page(line):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(line.removeprefix("page at ") + "/api/sessions") as reply:
            return [int(session["step"]) for session in json.load(reply)["sessions"]]
    except urllib.error.HTTPError as refusal:
        with refusal:
            return json.load(refusal)["error"]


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
        os.kill(first._connection.server.pid, signal.SIGKILL)
        s.step({"w": 1})
        assert s.parameters["w"] == -2
    assert not socket.exists()
    assert not list(directory.glob("server.*"))


def test_the_server_lives_until_its_last_client_has_left(tmp_path):
    with training(tmp_path) as (first, pid), optstate.local(tmp_path, retry_for=0) as second:
        first.kill()
        first.wait()
        assert second.open("run").step({"w": 1}).step == 2
        assert second._connection.server.pid == int(pid)
        visitor = optstate.connect(second.address, retry_for=0)
        visitor.sessions()
    with visitor:
        assert visitor.open("run").step_count == 2
    wait_until(lambda: has_ended(pid))


def test_scripts_that_start_at_once_share_one_server(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        clients = list(pool.map(optstate.local, [tmp_path / "new"] * 6))
    assert len({client._connection.server.pid for client in clients}) == 1
    for client in clients:
        client.close()


def test_a_script_that_ends_waits_until_its_steps_are_saved(tmp_path):
    script = COUNT.replace("resume=True", 'durability="checkpoint"')
    assert python(script, tmp_path).stderr == ""
    assert not (tmp_path / "server.json").exists()
    assert json.loads(command("show", "run", "--json", "--data", tmp_path))["position"]["step"] == 1


def test_a_forked_worker_does_not_keep_a_hold(tmp_path):
    script = "import os, optstate, sys; c = optstate.local(sys.argv[1]); os.fork() and print(c._connection.server.pid)"
    with running(sys.executable, "-uc", script + "; sys.stdin.read()", tmp_path) as (parent, pid):
        parent.kill()
        wait_until(lambda: has_ended(pid))


def test_signals_to_every_process_spare_a_server_that_has_clients(tmp_path):
    with optstate.local(tmp_path, retry_for=0) as client:
        s, pid = client.create("run", {"w": 0.0}, rule="sgd", lr=1), client._connection.server.pid
        for number in 2 * [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP]:
            os.kill(pid, number)
            s.step({"w": 1})
        assert s.parameters["w"] == -10
    wait_until(lambda: has_ended(pid))


def test_commands_and_the_page_work_on_a_live_folder(tmp_path):
    with optstate.local(tmp_path, retry_for=0) as client:
        s = client.create("run", {"w": 0.0}, rule="sgd", lr=1)
        with running(_binary.PATH, "page", "--data", tmp_path, "--http", "127.0.0.1:0") as (_, line):
            s.step({"w": 1})
            assert steps_on_page(line) == [1]
        command("checkpoint", "create", "run", "good", "--data", tmp_path)
        command("fork", "run", "copy", "--data", tmp_path)
        assert "copy: ok at step 1" in command("verify", "--data", tmp_path)
        assert s.step({"w": 1}).step == 2


def test_a_copy_of_a_live_folder_gets_a_server_of_its_own(tmp_path):
    with optstate.local(tmp_path / "runs") as client:
        s = client.create("run", {"w": 0.0}, rule="sgd", lr=1)
        shutil.copytree(tmp_path / "runs", tmp_path / "copy")
        command("delete", "run", "--yes", "--data", tmp_path / "copy")
        assert s.step({"w": 1}).step == 1


def test_a_second_host_is_refused_by_name_until_the_first_has_gone(tmp_path):
    with training(tmp_path, isolated("hostname node-17")) as (script, pid):
        with pytest.raises(optstate.Unavailable, match='in use on the host "node-17"'):
            optstate.local(tmp_path)
        os.kill(int(pid), signal.SIGKILL)
        script.kill()
    with optstate.local(tmp_path) as client:
        assert client.open("run").step_count == 1


def test_a_second_host_is_refused_where_each_has_its_own_locks(tmp_path):
    (tmp_path / "lock").touch()
    (tmp_path / "own lock").touch()
    launcher = isolated(f"hostname node-17 && mount --bind '{tmp_path}/own lock' {tmp_path}/lock")
    with training(tmp_path, launcher), pytest.raises(optstate.Unavailable, match="node-17"):
        optstate.local(tmp_path)


def test_an_open_page_gives_way_to_a_job_on_another_host(tmp_path):
    python(COUNT, tmp_path)
    with running(_binary.PATH, "page", "--data", tmp_path, "--http", "127.0.0.1:0") as (_, line):
        assert steps_on_page(line) == [1]
        with training(tmp_path, isolated("hostname node-17")) as (_, pid):
            pass
        wait_until(lambda: has_ended(pid))
        assert steps_on_page(line) == [2]


def test_a_job_with_a_tmp_of_its_own_can_be_looked_at(tmp_path):
    sockets = f"/tmp/optstate-{os.geteuid()}"
    with training(tmp_path, isolated(f"mkdir -p -m 700 {sockets} && mount -t tmpfs -o mode=700 none {sockets}")):
        assert "run" in command("sessions", "--data", tmp_path)


def test_tmpdir_may_have_any_name_and_gets_nothing(tmp_path):
    odd = tmp_path / "a,b#c?d%41"
    odd.mkdir()
    script = (
        COUNT + "print(s.step_count, flush=True); os.kill(client._connection.server.pid, 9); os.kill(os.getpid(), 9)"
    )
    assert python(script, odd / "runs", env={**os.environ, "TMPDIR": str(odd)}).stdout == "1\n"
    assert [path.name for path in odd.iterdir()] == ["runs"]


def test_a_socket_may_have_the_characters_of_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = "unix:b#c?d%41 é"
    with running(_binary.PATH, "serve", "--listen", address), optstate.connect(address) as client:
        client.create("run", {"w": 0.0}, rule="sgd", lr=1)
        assert "run" in command("sessions", "--server", address)


def test_a_cleaner_may_remove_the_sockets(tmp_path):
    script = """
folder = os.path.dirname(client.address.removeprefix("unix:"))
def clean():
    for name in os.listdir(folder):
        os.remove(os.path.join(folder, name))
clean()
with optstate.local(sys.argv[1]) as other:
    print(other.open("run").step_count)
clean()
os.kill(client._connection.server.pid, signal.SIGKILL)
print(s.step({"w": 1}).step)
"""
    sockets = f"/tmp/optstate-{os.geteuid()}"
    launcher = isolated(f"mkdir -p -m 700 {sockets} && mount -t tmpfs -o mode=700 none {sockets}")
    done = subprocess.run([*launcher, sys.executable, "-c", COUNT + script, tmp_path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1\n2\n", "")


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the filter is for x86-64 Linux")
def test_a_file_system_without_locks_is_named_with_the_remedy(tmp_path):
    # A seccomp filter makes flock, which is call 73, fail with ENOLCK, as on NFS without its lock daemon.
    script = """
import ctypes, errno, optstate, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 73), (0x06, 0, 0, 0x50000 | errno.ENOLCK), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_long
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
optstate.local(sys.argv[1])
"""
    complaint = python(script, tmp_path).stderr
    assert "has no working locks" in complaint
    assert "use a folder on another file system" in complaint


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
