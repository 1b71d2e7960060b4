"""One history: the launcher that starts its jobs, and what they share."""

import traceback
from collections import Counter
from dataclasses import dataclass, replace
from random import Random

import shardkeep as sk
from simulation.faults import Faults
from simulation.invariants import ENDS, ERRORS, SAVES_AGAIN, Judge
from simulation.jobs import Job
from simulation.key_value import KeyValueStore
from simulation.object_store import Disk
from simulation.plans import PADDING, TIMEOUT, draw_plan, draw_trigger
from simulation.record import SaveRecord
from simulation.scheduler import Killed, Process, Scheduler
from simulation.workloads import CheckpointerRank, Rank

_JOB_TIMEOUT = 60 * TIMEOUT
"""For a whole job, each of whose calls may take a few timeouts."""


@dataclass(frozen=True)
class Violation:
    invariant: str
    message: str


class World:
    def __init__(self, seed):
        self.random = Random(seed)
        self.plan = plan = draw_plan(self.random)
        self.scheduler = Scheduler(self.random, self._escaped)
        self.record = SaveRecord(self.scheduler)
        self.judge = Judge(self)
        self.faults = Faults(self)
        self.disk = Disk(self)
        self.disk.listing_lag, self.disk.lists_own_writes = plan.listing_lag, plan.lists_own_writes
        if plan.small_disk:
            self.disk.capacity = (plan.rules["keep_last"] + 1.5) * plan.ranks * PADDING
        self.violation = None
        self.events = []
        """The time, the process, the text, and whether it is a detail."""
        self.calls = 0
        self.fault_counts = Counter()
        self.overlapped = False
        """Whether a job was started while an earlier one lived."""
        self.rolled_back = False
        self.pruned_early = False
        self.healthy = False
        self._jobs = []
        self._background = []
        self._in_call = {}
        self._waiters = []

    def run(self):
        self.scheduler.spawn(Process("launcher", 0.0), self._launch_all)
        if not self.scheduler.run():
            self.violation = Violation(ENDS, f"Deadlock or endless polling in {self._open_calls()}.")

    def trace(self, text, detail=False):
        if not self.scheduler.stopped:
            self.events.append((self.scheduler.now, self.scheduler.current.process.name, text, detail))

    def count_fault(self, kind, where, detail=False):
        self.fault_counts[kind] += 1
        self.trace(f"FAULT {kind} {where}", detail)

    def fail(self, invariant, message):
        """End the history. It does not return."""
        if not self.scheduler.stopped:
            self.violation = Violation(invariant, message)
            self.scheduler.stopped = True
        raise Killed

    def call(self, label, function, *arguments, detail=False):
        """The result of a call to the product, and its `CheckpointError`. One of them is None."""
        process, result, error = self.scheduler.current.process, None, None
        self.calls += 1
        self._in_call[process] = label
        self.trace(f"{label} ...", detail=True)
        try:
            result = function(*arguments)
        except sk.CheckpointError as raised:
            error = raised
        if self.scheduler.stopped:
            raise Killed
        del self._in_call[process]
        if error:
            self.trace(f"{label}: {type(error).__name__}: {str(error)[:200]!r}")
        else:
            shown = getattr(result, "committed", result)
            self.trace(f"{label}: {shown if isinstance(shown, int | list) else 'returned'}", detail)
        return result, error

    def notify(self):
        self.scheduler.wake_all(self._waiters)

    def wait_until(self, condition, timeout=None):
        return self.scheduler.wait_until(condition, self._waiters, timeout)

    def in_background(self, name, work, delay):
        """Run `work` in a process of its own, which meets no fault of a job's plan."""
        process = Process(name, self.scheduler.wall_clock())

        def run():
            self.scheduler.block(delay)
            work()
            process.alive = False
            self.notify()

        self._background.append(process)
        self.scheduler.spawn(process, run)
        return process

    def observe(self, check):
        """Run `check` in a new process while all others stand still, so that it sees one moment."""
        observer = Process("judge", self.scheduler.wall_clock())
        observer.observer = True
        others = [*self._background, *(process for job in self._jobs for process in job.processes)]

        def run():
            check()
            observer.alive = False
            for process in others:
                self.scheduler.resume(process)
            self.notify()

        for process in others:
            self.scheduler.pause(process)
        self.scheduler.spawn(observer, run)
        self.wait_until(lambda: not observer.alive)

    def _launch_all(self):
        for plan in self.plan.jobs:
            job = self._launch(plan, last=plan is self.plan.jobs[-1])
            self._await(lambda job=job: job.over or job.crashed or job.given_up or job.aligned)
            if job.crashed:
                # A launcher may end the other ranks at once, or only after they have noticed.
                self.wait_until(lambda job=job: job.over, self.random.choice((0.005, 0.1, 4 * TIMEOUT)))
                job.kill(job.processes)
            if not job.aligned:
                self.scheduler.block(self.random.choice((0.01, 0.01, 1.2, 3 * TIMEOUT)))
        self._end_faults(job)
        self.judge.check_newest()
        if job.over:
            plan = replace(job.plan, actions=[], triggers=[], late=None, after_bit_flip=False)
            job = self._launch(plan, last=True)
        self.healthy = True
        self.notify()
        self._await(lambda: job.over)
        if not job.recovered:
            self.fail(SAVES_AGAIN, "The last job ended without its save.")
        self.judge.check_newest()
        self.judge.check_retention()
        self.scheduler.stopped = True

    def _launch(self, plan, *, last):
        before = self._jobs[-1] if self._jobs else None
        if not all(job.over for job in self._jobs):
            self.overlapped = True
            if self.random.random() < 0.6:
                plan.triggers.append(draw_trigger(self.random, "wake", len(plan.actions)))
        elif plan.after_bit_flip and not any(process.alive for process in self._background):
            self.observe(self.judge.flip_bit)
        kept = before and before.over and plan.keeps_kv
        kv = before.kv if kept else KeyValueStore(self.scheduler, self.faults)
        job = Job(self, len(self._jobs), plan, kv, last=last)
        self._jobs.append(job)
        traits = {
            ", ".join(plan.actions) or "only the last save": True,
            "in lock step": plan.lock_step,
            "with a misspelt metric": plan.misspells_metric,
            "on the same key-value store": kept,
        }
        self.trace(f"starts job {job.number}: {'; '.join(text for text, holds in traits.items() if holds)}")
        program = CheckpointerRank if self.plan.workload == "steps" else Rank
        for process in job.processes:
            self.scheduler.spawn(process, program(self, job, process).run)
        return job

    def _end_faults(self, last):
        self.faults.enabled = False
        self.faults.wake_replaced()
        self._await(
            lambda: (
                all(job.over or (job is last and job.aligned) for job in self._jobs)
                and not any(process.alive for process in self._background)
            )
        )
        self.scheduler.block(self.disk.listing_lag + 0.001)
        self.disk.listing_lag = 0.0
        self.trace("ends the faults")

    def _await(self, condition):
        if not self.wait_until(condition, _JOB_TIMEOUT):
            self.fail(ENDS, f"After {_JOB_TIMEOUT:g} s, still in {self._open_calls()}.")

    def _open_calls(self):
        return [f"{process.name}: {label}" for process, label in self._in_call.items() if process.alive]

    def _escaped(self, error):
        self.violation = Violation(ERRORS, "".join(traceback.format_exception(error, limit=-6)))
        self.scheduler.stopped = True
