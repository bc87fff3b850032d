"""Run in real processes, which get the signals of a scheduler."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import signalled_scripts as scripts
from models import assert_same
from servers import wait_until

import optstate

LONG = pytest.mark.skipif(not os.environ.get("OPTSTATE_LONG"), reason="set OPTSTATE_LONG=1")
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "optstate.torch"])


def exit_codes(*calls):
    processes = [FORKS.Process(target=function, args=arguments) for function, *arguments in calls]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(50)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=LONG)])
def test_a_signal_to_the_script_and_its_workers_saves_the_iteration_and_then_acts(client, name, number):
    assert exit_codes((scripts.signalled_in_an_iteration, client.address, name, number)) == [-number]
    assert client.info(name).step == 8
    assert_same(scripts.train(scripts.maker(client.address, name), workers=0), scripts.train(None, workers=0))


def test_the_scripts_own_handler_runs_after_the_save_and_at_once_outside_the_loop(client, name):
    assert exit_codes((scripts.with_a_handler, client.address, name)) == [0]


@pytest.mark.parametrize(
    ("script", "arguments", "saved"),
    [
        (scripts.signalled_while_evaluating, (), 4),
        (scripts.own_loop, (2,), 3),
        pytest.param(scripts.own_loop, (None,), 0, marks=LONG),
        (scripts.breaks_after_a_signal, (True,), 3),
        pytest.param(scripts.breaks_after_a_signal, (False,), 0, marks=LONG),
    ],
)
def test_a_signal_waits_for_a_commit_that_comes_but_not_for_ever(client, name, script, arguments, saved):
    assert exit_codes((script, client.address, name, *arguments)) == [-signal.SIGTERM]
    assert client.info(name).step == saved


def test_ranks_agree_on_a_signal_that_one_of_them_got(client, name, tmp_path):
    def launch(signal_at):
        return exit_codes(*[(scripts.one_rank, client.address, name, rank, tmp_path, signal_at) for rank in (0, 1)])

    assert launch(9) == [-signal.SIGTERM] * 2
    assert [int((tmp_path / f"begun-{rank}").read_text()) for rank in (0, 1)] == [client.info(name).step] * 2
    assert launch(None) == [0, 0]


@LONG
def test_sigterm_to_every_process_under_torchrun_loses_no_iteration(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", scripts.__file__, tmp_path]

    def begun(rank):
        log = tmp_path / f"begun-{rank}"
        return [int(line) for line in log.read_text().split()] if log.exists() else []

    for after in (15, 40, 72):
        with subprocess.Popen(command) as torchrun:
            wait_until(lambda after=after: len(begun(0)) >= after, 200)
            everyone = [psutil.Process(torchrun.pid), *psutil.Process(torchrun.pid).children(recursive=True)]
            for process in 2 * everyone[::-1]:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
        psutil.wait_procs(everyone, 30)  # The second signal can end torchrun ahead of its ranks.
        with optstate.local(tmp_path / "runs") as client:
            assert client.info("run").step == len(begun(0)) < 120
    subprocess.run(command, check=True)
    assert begun(0) == begun(1) == list(range(120))
