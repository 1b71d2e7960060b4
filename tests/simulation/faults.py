"""Setting off a job's planned faults as its requests reach their points."""

from contextlib import suppress

import shardkeep as sk
from simulation import seams
from simulation.plans import STALE_AFTER, TIMEOUT
from simulation.record import ROOT
from simulation.sidecars import Sidecar


class Faults:
    def __init__(self, world):
        self.enabled = True
        self._world = world
        self._replaced = []
        self._copier = None

    def reach(self, point, name="", effect=None):
        """Returns how the request is to fail, if it is. A stop takes hold when the caller next blocks."""
        process = self._world.scheduler.current.process
        if process.job is None or not self.enabled:
            return None
        due = None
        for trigger in process.job.plan.triggers:
            # A second that is due waits for the next request, so that no effect lands twice.
            if trigger.point == point and (trigger.countdown or not due):
                trigger.countdown -= 1
                due = trigger if trigger.countdown == -1 else due
        return due and self._strike(due.kind, process, f"at {point} {name}", effect)

    def wake_replaced(self):
        while self._replaced:
            self._wake(self._replaced.pop())

    def _strike(self, kind, process, where, effect):
        world, job = self._world, process.job
        if kind == "check":
            world.judge.check_newest()
        elif kind == "wake":
            self.wake_replaced()
        elif kind == "sidecar":
            self._start_sidecar(world.random.choice(world.plan.sidecars))
        elif kind == "prune":
            world.in_background("prune", self._prune, world.random.choice((0, 0, 1.5)))
        elif kind.endswith((" rank", " job")):
            world.count_fault(kind, where)
            self._stop(kind, job, [process] if kind.endswith("rank") else job.processes, effect)
        else:
            world.count_fault(kind, where)
            if kind == "late effect" and effect:
                self._land_later(effect)
            return kind
        return None

    def _start_sidecar(self, action):
        # Only one copy at a time may write to a root.
        if action != "copy" or not (self._copier and self._copier.processes[0].alive):
            sidecar = Sidecar(self._world, action)
            self._copier = sidecar if action == "copy" else self._copier

    def _stop(self, kind, job, victims, effect):
        world = self._world
        if kind.startswith("crash"):
            if effect and world.random.random() < 0.3:
                self._land_later(effect)
            job.kill(victims)
            return
        for victim in victims:
            world.scheduler.pause(victim)
        if kind.startswith("freeze"):
            seconds = TIMEOUT * world.random.choice((0.02, 0.7, 1.2, 1.6, 3)) * world.random.uniform(0.9, 1.1)
            world.in_background("timer", lambda: self._wake(victims), seconds)
            if (
                world.plan.workload == "steps"
                and not isinstance(job, Sidecar)
                and world.random.random() < 0.3
            ):
                # Just before the wake-up, when the frozen save looks most like an abandoned one.
                world.in_background("prune", self._prune, 0.9 * seconds)
        else:
            self._replaced.append(victims)
            job.given_up = True
            world.notify()

    def _wake(self, victims):
        self._world.trace(f"wakes {', '.join(victim.name for victim in victims)}")
        for victim in victims:
            self._world.scheduler.resume(victim)

    def _land_later(self, effect):
        def land():
            with suppress(sk.CheckpointError):
                effect()

        self._world.in_background("late", land, self._world.random.choice((0.003, 0.03, 0.3, 5)))

    def _prune(self):
        world = self._world
        stale_after = world.random.choice(STALE_AFTER)
        world.pruned_early |= stale_after == min(STALE_AFTER)
        world.call(f"prune, stale_after={stale_after}", seams.prune, ROOT, world.plan.rules, stale_after)
