"""The invariants, judged by what the public functions load."""

import math
import re

import shardkeep as sk
from simulation.plans import TIMEOUT
from simulation.record import COPY, DURABLE, LATEST, MIRROR, ROOT
from simulation.seams import MANIFEST

NEWEST = "the newest acknowledged save loads"
FENCED = "an older writer replaces no commit"
PLAIN = "a plain save into the root is restored"
UNMIXED = "no checkpoint mixes calls"
REUSED = "a reused object holds what was saved"
PINNED = "pinned steps survive"
COPIED = "a copy keeps its pin"
BEST = "the best step survives"
HELD = "a held step survives"
FOLLOWED = "follow yields each step once"
MIRRORED = "a mirror has the run's steps, with their pins and metrics"
DROPPED = "a drop takes effect whole, and spares the newest step"
NAMED = "the root names the step that restore loads"
DAMAGED = "a damaged step is not deleted"
SAVES_AGAIN = "healthy ranks save again"
ENDS = "no call hangs"
PARTS = "a save without collectives is committed"
ERRORS = "only CheckpointError escapes"


def slow_value(step, rank):
    """A part of the state that most steps leave unchanged."""
    return f"{step // 5} on {rank}"


def _every_rank(saved, rank, size):
    return {"ranks": list(saved.values() if isinstance(saved, dict) else saved)}


class Judge:
    def __init__(self, world):
        self._world = world
        self._record = world.record
        self._damaged = {}
        """For each step with a flipped bit: when that happened, and the step's objects."""

    def check_newest(self):
        self._world.observe(self._check_root if self._world.plan.workload == "steps" else self._check_latest)

    def check_retention(self):
        if self._world.plan.workload == "steps":
            self._check_damaged()
            self._world.observe(self._check_kept)
            if self._world.plan.sidecars:
                self._world.observe(self._check_sidecars)

    def require_kept(self, invariant, step):
        if (save := self._record.only_save(step)) and step not in self._damaged:
            self._require_step(invariant, save, ROOT)

    def check_parts(self, save):
        """When every rank has returned from a save with collective=False."""

        def check():
            alone = all(other is save or other.precedes(save) for other in self._record.saves)
            if alone and self._read(LATEST)[0] is not save:
                self._world.fail(PARTS, f"Every rank returned from {save}, and it is not committed.")

        if not any(save.reports):
            self._world.observe(check)

    def identify(self, stamps, step=None):
        """The save that wrote these values, which are one for each rank."""
        calls = {tuple(stamp[:3]) for stamp in stamps}
        whole = len(calls) == 1 and [stamp[3] for stamp in stamps] == [*range(self._world.plan.ranks)]
        save = self._record.find(calls.pop(), step) if whole else None
        if save is None:
            place = "The checkpoint" if step is None else f"Step {step}"
            self._world.fail(UNMIXED, f"{place} holds (job, call, step, rank) = {stamps}.")
        return save

    def require_newest(self, found, outcome, before=math.inf):
        """`found` is the save that a restore or a read gave, or None."""
        steps = self._world.plan.workload == "steps"
        for promised in reversed(self._record.promised(before)):
            if found is None:
                self._world.fail(NEWEST, f"{promised} was acknowledged, but the result is {outcome}")
            if found is promised or not found.precedes(promised):
                continue
            if steps and found.step > promised.step and not self._rolled_back(found, promised):
                continue
            if steps and self._awaits_durable_takeover(found, promised, before):
                continue
            invariant = NEWEST
            if steps and promised.kind != "step":
                invariant = PLAIN
            elif steps and found.step == promised.step and found.job != promised.job:
                invariant = FENCED
            self._world.fail(invariant, f"{promised} was acknowledged, but the result is {found}.")

    def excuses_failed_restore(self):
        """Whether a root's only live step may be damaged, by a flipped bit or a short `stale_after`."""
        world = self._world
        if world.pruned_early and world.rolled_back:
            return True
        return bool(self._damaged or world.pruned_early) and not self._record.promised()

    def flip_bit(self):
        """Damage one step's manifest. Nothing may be running, since it might have decided on a deletion."""
        world = self._world
        names = [n for n in world.disk.below(f"{ROOT}/step-") if n.endswith(MANIFEST)]
        if not names:
            return
        name = world.random.choice(names)
        uri = name.removesuffix(f"/{MANIFEST}")
        step = int(uri.rpartition("-")[2])
        victim, _ = self._read(uri, step)
        if victim is None:
            return
        stored = world.disk.objects[name]
        content = bytearray(stored.content)
        content[world.random.randrange(len(content))] ^= 1 << world.random.randrange(8)
        world.disk.objects[name] = stored._replace(content=bytes(content))
        if self._read(uri, step)[0]:
            return
        world.count_fault("flipped bit", name)
        own = [
            key for key in world.disk.below(f"{uri}/") if key.split("/")[-2].encode()[-8:] in stored.content
        ]
        self._damaged[step] = world.scheduler.now, [name, *own]
        for save in self._record.saves:
            save.excused |= not victim.precedes(save)

    def _rolled_back(self, found, promised):
        """Whether the commit of `promised` superseded `found`, which has a higher number."""
        rollback = promised.rollback
        if rollback is None or self._world.plan.listing_lag:
            return False
        return (found.started if found.kind == "step" else found.acknowledged) < rollback.started

    def _awaits_durable_takeover(self, found, promised, before):
        """Whether `promised` saved the step of `found` again, and a new job then superseded it.

        That job's first commit does not wait for its takeover of the durable root, so `found` may stay there
        until a save commits that began after this takeover.
        """
        if (found.job, found.step) != (promised.job, promised.step) or DURABLE not in found.roots:
            return False
        newer = [
            save
            for save in self._record.saves
            if save.kind == "step" and save.job != found.job and save.job_restored < found.acknowledged
        ]
        if any(save.held_every_root and save in self._record.promised(before) for save in newer):
            return False
        return DURABLE not in promised.roots and any(save.step < found.step for save in newer)

    def _read(self, uri, step=None):
        try:
            state = sk.read(uri)
        except sk.CheckpointError as error:
            return None, repr(error)
        values = state["mine"]
        expected = {rank: slow_value(stamp[2], rank) for rank, stamp in values.items()}
        if self._world.plan.incremental and state.get("slow") != {"value": expected}:
            self._world.fail(REUSED, f"{uri} has {state}.")
        return self.identify([values[rank] for rank in sorted(values)], step), ""

    def _check_latest(self):
        self.require_newest(*self._read(LATEST))

    def _check_root(self):
        state = {"mine": sk.PerRank(None)}
        if self._world.plan.incremental:
            state["slow"] = {"value": sk.PerRank(None)}
        durable = sk.Tier(DURABLE, every_steps=1) if self._world.plan.durable_every else None
        options = {"on_resize": _every_rank}
        try:
            with sk.Checkpointer(ROOT, durable=durable, timeout=TIMEOUT, options=options) as checkpointer:
                step = checkpointer.restore(state)
        except sk.CheckpointError as error:
            # A short `stale_after` can damage a rollback's first step. The error then names the one before.
            named = re.search(r"pass step=(\d+)", str(error)) if self._world.pruned_early else None
            found = named and self._read(f"{ROOT}/step-{named[1]}", int(named[1]))[0]
            self.require_newest(found, repr(error))
            return
        value = state["mine"].value
        stamps = value["ranks"] if isinstance(value, dict) else [value]
        self.require_newest(None if step is None else self.identify(stamps, step), "None.")
        if step in self._record.drops and self._is_linear and "extra" not in sk.read(f"{ROOT}/step-{step}"):
            self._world.fail(DROPPED, f"Step {step} is the newest, and lacks a key.")
        if self._is_over and (named := sk.inspect(ROOT).uri) != f"{ROOT}/step-{step}":
            self._world.fail(NAMED, f"The root names {named}, and restore loads step {step}.")

    @property
    def _is_over(self):
        """Whether the last job has committed its save, with no fault left."""
        return self._world.healthy and not self._damaged and not self._world.pruned_early

    @property
    def _is_linear(self):
        """A rollback, even one that is due to damage or to another job, takes steps out of the ranking."""
        world = self._world
        return not (self._damaged or world.overlapped or world.plan.listing_lag or world.rolled_back)

    def _check_sidecars(self):
        record = self._record
        for step in sorted(record.pins):
            self.require_kept(PINNED, step)
        _, best, was_accepted = min(record.evaluations, default=(0, 0, False))
        if was_accepted and self._is_linear:
            self.require_kept(BEST, best)
        if "copy" in self._world.plan.sidecars:
            self._check_mirror()

    def _check_mirror(self):
        """Whatever interrupted copies have left, one more makes the mirror complete."""
        world, run = self._world, sk.Run(ROOT, timeout=TIMEOUT)
        world.call("copy", lambda: run.copy_to(MIRROR, mirror=True))
        copies = {info.step: info for info in sk.Run(MIRROR, timeout=TIMEOUT).steps()}
        for info in (steps := run.steps()):
            original, copy = self._read(info.uri, info.step)[0], copies.get(info.step)
            found = copy and self._read(copy.uri, info.step)[0]
            if original and (
                found is not original or (copy.metrics, copy.pinned) != (info.metrics, info.pinned)
            ):
                world.fail(MIRRORED, f"The run has {original} as {info}, and the mirror {found} as {copy}.")
        if steps and self._read(steps[-1].uri, steps[-1].step)[0] and max(copies) != steps[-1].step:
            world.fail(MIRRORED, f"The run ends at step {steps[-1].step}, and the mirror at {max(copies)}.")

    def _check_damaged(self):
        for step, (when, names) in self._damaged.items():
            saved_again = any(save.step == step and save.started > when for save in self._record.saves)
            may_go = saved_again or step in self._record.deletes
            if not may_go and (gone := [n for n in names if n not in self._world.disk.objects]):
                self._world.fail(DAMAGED, f"{gone[0]} is gone.")

    def _check_kept(self):
        world, record = self._world, self._record
        kept = [(PINNED, save) for save in record.saves if save.pinned]
        if "metric" in world.plan.rules and self._is_linear and record.saves and not world.plan.sidecars:
            kept.append((BEST, min(record.saves, key=lambda save: save.loss)))
        for invariant, save in kept:
            if save.kind != "step" or save.step in self._damaged or record.may_be_replaced(save):
                continue
            for root in save.roots:
                if invariant == PINNED or root == ROOT:
                    self._require_step(invariant, save, root)
            if invariant == PINNED and ROOT in save.roots and world.plan.copies_pins:
                self._check_copy(save)

    def _require_step(self, invariant, save, root):
        found, error = self._read(f"{root}/step-{save.step}", save.step)
        if found is not save:
            self._world.fail(invariant, f"{save} was acknowledged, but {root} gives {found or error}")

    def _check_copy(self, save):
        root = f"{COPY}-{save.step}"
        sk.convert(f"{ROOT}/step-{save.step}", f"{root}/step-{save.step}", timeout=TIMEOUT)
        with sk.Checkpointer(root, keep_last=1, timeout=TIMEOUT) as checkpointer:
            checkpointer.save(save.step + 1, {"mine": sk.PerRank(None)})
        self._require_step(COPIED, save, root)
