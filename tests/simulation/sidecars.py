"""Processes beside the training job, which use `sk.Run`. They meet faults of their own."""

from dataclasses import dataclass, field

import shardkeep as sk
from simulation.invariants import DROPPED, FOLLOWED, HELD
from simulation.plans import TIMEOUT, draw_trigger
from simulation.record import MIRROR, ROOT

LEASE = 1.0
_FAULTS = ("crash job", "freeze job", "failed call", "lost reply", "late effect")


@dataclass
class _Plan:
    triggers: list = field(default_factory=list)


class Sidecar:
    """One call of `sk.Run`. To `Faults` it looks like a job with one process."""

    def __init__(self, world, action):
        self.plan, self._world, self._action = _Plan(), world, action
        if world.random.random() < 0.4:
            self.plan.triggers.append(draw_trigger(world.random, world.random.choice(_FAULTS), 2))
        self._is_healthy = not self.plan.triggers
        process = world.in_background(action, self._work, world.random.choice((0, 0, 0, 0.01, 0.05)))
        process.job, self.processes = self, [process]

    def kill(self, processes):
        self.processes[0].alive = False
        self._world.notify()

    def _work(self):
        world = self._world
        self._run = sk.Run(ROOT, timeout=TIMEOUT)
        if self._action in ("follow", "copy"):
            world.call(self._action, getattr(self, f"_{self._action}"))
        elif steps := world.call("steps", self._run.steps)[0]:
            # The oldest steps are those that a prune is about to delete.
            step = world.random.choice(steps[:2]).step
            world.call(f"{self._action} step {step}", getattr(self, f"_{self._action}"), step)

    def _pin(self, step):
        self._run.annotate(step, pin=True)
        self._world.record.pins.add(step)

    def _evaluate(self, step):
        record, loss = self._world.record, self._world.random.random()
        record.evaluations.append(evaluation := [loss, step, False])
        evaluation[2] = self._run.annotate(step, {"loss": loss}).metrics["loss"] == loss

    def _hold(self, step):
        with self._run.hold(step, lease=LEASE):
            self._read_later(step)

    def _follow(self):
        seen = []
        for info in self._run.follow(poll=0.05, idle=0.1):
            if info.step in seen and self._world.record.only_save(info.step):
                self._world.fail(FOLLOWED, f"Step {info.step} came twice.")
            seen.append(info.step)
            self._read_later(info.step)

    def _read_later(self, step):
        world = self._world
        world.scheduler.block(world.random.choice((0.02, 0.1, 2 * LEASE)))
        if self._is_healthy:
            world.observe(lambda: world.judge.require_kept(HELD, step))

    def _copy(self):
        self._run.copy_to(MIRROR, mirror=True)

    def _drop(self, step):
        world = self._world
        world.record.drops.add(step)
        self._run.drop(step, "extra")

        def check():
            found, _ = world.call("read", sk.read, f"{ROOT}/step-{step}", detail=True)
            if found and "extra" in found and world.record.only_save(step):
                world.fail(DROPPED, f"Step {step} still has the key that was dropped.")

        world.observe(check)
