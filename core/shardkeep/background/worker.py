"""The worker process's side of the process executor: it receives saves and writes them."""

import gc
import logging
import os
import pickle
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import torch

from shardkeep.background.protocol import BEAT, READY, Connection, Handshake, Logged, SaveRequest, TargetSpec
from shardkeep.coordinator.failure import explain, public_kind
from shardkeep.coordinator.operation import Operation
from shardkeep.coordinator.worker_group import RankSpec, WorkerCoordinator, connect
from shardkeep.engine.staging import form_of, lay_out, map_shared, tensors_of, with_tensors
from shardkeep.errors import BackendError, CheckpointError
from shardkeep.operations.save import write_save
from shardkeep.operations.session import Session
from shardkeep.registry.target import resolve
from shardkeep.reports import SaveReport
from shardkeep.system.working_directory import IS_GONE

_LONGEST_SILENCE = 1.0


class Worker(logging.Handler):
    """Serves each save on its socket, and passes this process's log to the trainer's."""

    def __init__(self) -> None:
        super().__init__()
        self._coordinators: dict[RankSpec, WorkerCoordinator] = {}
        self._channels: list[Connection] = []
        self._opening = threading.Lock()
        # One torch thread leaves the other cores to training.
        torch.set_num_threads(1)
        logger = logging.getLogger("shardkeep")
        logger.addHandler(self)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        # Freezing the imported modules' objects keeps the collection after each save short.
        gc.freeze()

    def emit(self, record: logging.LogRecord) -> None:
        for channel in self._channels[-1:]:
            with suppress(OSError):
                channel.say(Logged(record.levelno, self.format(record)))

    def serve(self, connection: socket.socket) -> None:
        # Socket errors are expected: the trainer closes the socket if the save has failed on another rank.
        with closing(Connection(connection, None)) as channel, suppress(OSError, EOFError):
            handshake: Handshake = channel.hear()
            try:
                coordinator = self._coordinator(handshake)
            except CheckpointError as error:
                channel.say(error)
                return
            channel.say(READY)
            payload, memory = channel.receive()
            with self._reporting_to(channel, handshake.timeout):
                outcome = self._attempt(handshake, coordinator, payload, memory)
            channel.say(outcome)
        # Reference cycles keep the snapshot mapped, and an idle process would never collect them by itself.
        gc.collect()

    def _coordinator(self, handshake: Handshake) -> WorkerCoordinator | None:
        if (rank_spec := handshake.rank_spec) is None:
            return None
        with self._opening:
            if rank_spec not in self._coordinators:
                self._coordinators[rank_spec] = connect(rank_spec, handshake.number, handshake.timeout)
            return self._coordinators[rank_spec]

    @contextmanager
    def _reporting_to(self, channel: Connection, timeout: float) -> Iterator[None]:
        over = threading.Event()

        def beat() -> None:
            with suppress(OSError):
                while not over.wait(min(timeout / 4, _LONGEST_SILENCE)):
                    channel.say(BEAT)

        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        self._channels.append(channel)
        try:
            yield
        finally:
            self._channels.remove(channel)
            over.set()
            heart.join()

    def _attempt(
        self,
        handshake: Handshake,
        coordinator: WorkerCoordinator | None,
        payload: bytearray,
        memory: int | None,
    ) -> SaveReport | CheckpointError:
        action, timeout = handshake.action, handshake.timeout
        try:
            operation = (
                coordinator.resume(handshake.number, action, timeout)
                if coordinator
                else Operation(action, timeout)
            )
            with operation:
                return self._save(operation, pickle.loads(payload), memory)
        except BaseException as error:
            # A plugin's own error type may not survive pickling.
            return public_kind(error)(explain(error, action))
        finally:
            if memory is not None:
                os.close(memory)

    def _save(self, operation: Operation, order: SaveRequest, memory: int | None) -> SaveReport:
        job = order.planned.job
        forms = [form_of(item) for item in tensors_of(job)]
        tensors = lay_out(map_shared(memory), forms) if memory is not None else []
        planned = replace(order.planned, job=with_tensors(job, tensors))
        with self._open(operation, order.target_spec) as session:
            if operation.action != f"save {session.label}":
                raise BackendError(
                    f"Could not {operation.action}: in the background process that URI leads to "
                    f'{session.label}. Use options={{"executor": "thread"}}.'
                )
            session.leave_a_core()
            order.clock.lap("queue")
            return write_save(session, planned, order.clock)

    def _open(self, operation: Operation, target_spec: TargetSpec) -> Session:
        with self._opening:
            _enter(target_spec.folder)
            for name in os.environ.keys() - target_spec.environment.keys():
                del os.environ[name]
            os.environ.update(target_spec.environment)
            try:
                target = resolve(target_spec.uri, None, writing=True)
                return Session(replace(target, options=pickle.loads(target_spec.options)), operation)
            except Exception as error:
                if IS_GONE in str(error):
                    raise
                raise BackendError(
                    f"{explain(error, operation.action)}\nThe trainer could open this URI, so it needs "
                    "something that exists only in the trainer's process. "
                    'Use options={"executor": "thread"}.'
                ) from error


def _enter(folder: str | None) -> None:
    """Change to the trainer's working directory, or to a deleted directory if the trainer's is deleted.

    Relative paths then fail here as they do in the trainer, and do not lead to some other place.
    """
    if folder is not None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.chdir(folder)
            return
    with tempfile.TemporaryDirectory(prefix="shardkeep-") as empty:
        os.chdir(empty)
