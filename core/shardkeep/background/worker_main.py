"""The worker process's entry point: `python -m shardkeep.background.worker_main SOCKET TRAINER_PID`."""

import os
import signal
import socket
import sys
import threading

from shardkeep.background.protocol import NEW_SAVE

_LOOK_EVERY = 0.2


def main(descriptor: int, trainer: int) -> None:
    threading.Thread(target=_follow, args=(trainer,), daemon=True).start()
    # Imported after the thread above has started: importing torch takes seconds, in which the trainer may
    # die.
    from shardkeep.background.worker import Worker

    worker = Worker()
    control = socket.socket(fileno=descriptor)
    control.setblocking(True)
    while True:
        command, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if command != NEW_SAVE:
            return
        connection = socket.socket(fileno=descriptors[0])
        threading.Thread(target=worker.serve, args=(connection,), daemon=True).start()


def _follow(trainer: int) -> None:
    """Exit when the trainer has exited or sends SIGTERM.

    The parent's process id is polled, because a fork of the trainer may keep the control socket open.
    """
    while os.getppid() == trainer:
        received = signal.sigtimedwait({signal.SIGTERM}, _LOOK_EVERY)
        if received and received.si_pid == trainer:
            os._exit(128 + signal.SIGTERM)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
    # os._exit does not wait for threads, one of which may hang in a store. Nothing is left to flush.
    os._exit(0)
