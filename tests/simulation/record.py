"""The saves that a history has begun, and which of them were acknowledged."""

import math
from dataclasses import dataclass, field

ROOT = "sim://run"
DURABLE = "sim://durable"
COPY = "sim://copy"
MIRROR = "sim://mirror"
LATEST = "sim://latest"


@dataclass(frozen=True)
class Rollback:
    base: int
    started: float


@dataclass(eq=False)
class Save:
    """One call on all ranks, with its retries."""

    job: int
    call: int
    step: int
    kind: str
    """ "step" for a Checkpointer's, "plain", "convert", or "parts" for collective=False."""
    started: float
    job_restored: float = -math.inf
    """When its job first began to restore."""
    held_every_root: bool = False
    """Whether its job had taken over the main and the durable root when rank 0 made the call."""
    rollback: Rollback | None = None
    pinned: bool = False
    loss: float = math.inf
    acknowledged: float = math.inf
    roots: list[str] = field(default_factory=list)
    """Those in which it was acknowledged."""
    reports: list[bool] = field(default_factory=list)
    """With collective=False: `committed` of each rank that returned."""
    excused: bool = False
    """Whether damage from outside may have made it, or the save that stood for it, unloadable."""

    @property
    def stamp(self):
        return self.job, self.call, self.step

    def __str__(self):
        return f"step {self.step} of job {self.job} (call {self.call}, {self.kind})"

    def precedes(self, other):
        """Whether this must not stand in place of `other`. Of two that overlap, neither precedes."""
        if self.acknowledged < other.started:
            return True
        if self.job == other.job:
            # Only a Checkpointer is fenced, so any other save in doubt may still land.
            return self.kind == "step" and self.call < other.call
        return self.kind == "step" and self.started < other.job_restored


class SaveRecord:
    def __init__(self, scheduler):
        self.saves = []
        self.pins = set()
        """The steps for which `Run.annotate` has acknowledged a pin."""
        self.evaluations = []
        """For each metric that `Run.annotate` was given: its value, its step, and whether it was accepted."""
        self.drops = set()
        self.deletes = set()
        self._scheduler = scheduler

    def begin(self, job, call, step, kind, **facts):
        """The first rank to make a call records it."""
        for save in self.saves:
            if save.stamp == (job, call, step):
                return save
        self.saves.append(Save(job, call, step, kind, self._scheduler.now, **facts))
        return self.saves[-1]

    def acknowledge(self, save, root):
        save.acknowledged = min(save.acknowledged, self._scheduler.now)
        if root not in save.roots:
            save.roots.append(root)

    def find(self, stamp, step=None):
        """The save whose values carry `stamp`. A conversion has the stamp of its source."""
        at_step = [save for save in self.saves if step in (None, save.step)]
        exact = [save for save in at_step if save.stamp == stamp]
        return next(iter(exact or [save for save in at_step if save.kind == "convert"]), None)

    def promised(self, before=math.inf):
        return [save for save in self.saves if save.acknowledged < before and not save.excused]

    def may_be_replaced(self, save):
        if save.step in self.deletes:
            return True
        return any(s is not save and s.step == save.step and not s.precedes(save) for s in self.saves)

    def only_save(self, step):
        """The save at this step, if there was one only, it is acknowledged, and nobody asked to delete it."""
        saves = [save for save in self.saves if save.step == step]
        return saves[0] if len(saves) == 1 and ROOT in saves[0].roots and step not in self.deletes else None

    def next_step(self):
        return max((save.step for save in self.saves), default=0) + 1
