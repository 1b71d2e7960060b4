"""What becomes of background saves when the trainer ends."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import shardkeep as sk
from support.gated import eventually
from support.processes import background_processes, is_running
from support.servers import free_port

PRELUDE = """
import os, signal, sys, time, torch, torch.distributed as dist, shardkeep as sk
from support import gated
gate = (installation := gated.installed(sys.argv[1])).__enter__()
"""


def start(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [
        sys.executable,
        "-Wignore:This process",
        "-c",
        PRELUDE + textwrap.dedent(script),
        *map(str, arguments),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, start_new_session=True, **pipes)


def test_a_normal_exit_waits_for_saves_and_logs_the_errors_that_nobody_collected(gate, s3):
    script = """
        rank = int(sys.argv[2])
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{sys.argv[3]}", rank=rank, world_size=2)
        state, options = {"x": sk.PerRank(torch.ones(3))}, {"max_in_flight": 3}
        sk.async_save(gate.uri("good"), state, options=options)
        sk.async_save(gate.uri("bad"), state, options=options)
        sk.async_save(sys.argv[4], state, options=options | eval(sys.argv[5]))
        # Rank 0 hosts the store that the saves go on using.
        dist.destroy_process_group()
        print("leaving", flush=True)
    """
    # A name has to be resolved, in a thread pool that the exit shuts down.
    by_name, port, uri = s3.at(s3.endpoint.replace("127.0.0.1", "localhost")), free_port(), s3.uri()
    with gate.failing("put", "bad"):
        with gate.holding("put"):
            trainers = [start(script, gate.folder, rank, port, uri, by_name.options) for rank in range(2)]
            assert all("leaving\n" in trainer.stdout for trainer in trainers)
        logs = [trainer.communicate(timeout=60)[1] for trainer in trainers]
    assert [trainer.returncode for trainer in trainers] == [0, 0], logs
    assert all(log.count("nobody collected the error") == 1 and "bad failed" in log for log in logs), logs
    for saved in (sk.read(gate.uri("good")), sk.read(uri, options=s3.options)):
        assert torch.equal(saved["x"][1], torch.ones(3))


def test_the_process_outlasts_signals_to_the_job_but_not_its_trainer(gate):
    script = """
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        sk.async_save(gate.uri("a"), {"x": torch.ones(3)}, options={"executor": "process"}).result()
        # A data loader's worker holds every descriptor of the trainer, and may outlive it.
        if not (worker := os.fork()):
            time.sleep(60)
            os._exit(0)
        print(worker, flush=True)
        time.sleep(60)
    """
    with start(script, gate.folder) as trainer:
        try:
            with gate.holding("put"):
                writer = gate.await_arrival()
                for number in (signal.SIGTERM, signal.SIGINT):
                    os.killpg(trainer.pid, number)
            worker = int(trainer.stdout.readline())
            assert background_processes(trainer.pid) == [writer]
            trainer.kill()
            eventually(lambda: not is_running(writer), 5)
            assert is_running(worker)
        finally:
            os.killpg(trainer.pid, signal.SIGKILL)
    sk.verify(gate.uri("a"))


def test_an_exit_ends_the_process_and_a_save_made_during_the_exit_commits(gate):
    script = """
        import atexit
        atexit.register(sk.async_save, gate.uri("late"), {"n": 2})
        sk.async_save(gate.uri("a"), {"n": 1}, options={"executor": "process"})
        if not (worker := os.fork()):
            # A fork neither waits for its parent's saves nor ends its parent's process.
            atexit.unregister(sk.async_save)
            sk.async_save(sys.argv[1] + "/fork", {"x": torch.ones(2)})
            sys.exit()
        os.waitpid(worker, 0)
        print("leaving", flush=True)
    """
    with gate.holding("put"):
        trainer = start(script, gate.folder)
        writer = gate.await_arrival()
        assert trainer.stdout.readline() == "leaving\n"
    assert trainer.communicate(timeout=60)[1] == "" and not is_running(writer)
    assert sk.read(gate.uri("a")) == {"n": 1} and sk.read(gate.uri("late")) == {"n": 2}
    sk.verify(gate.folder / "fork")
