"""The program of one rank. It calls only the public functions."""

from contextlib import suppress

import shardkeep as sk
from simulation.invariants import SAVES_AGAIN, UNMIXED, slow_value
from simulation.jobs import JobEnded
from simulation.plans import PADDING, TIMEOUT
from simulation.primitives import exit_normally
from simulation.record import DURABLE, LATEST, ROOT, Rollback


def _is_taken_over(tier):
    return tier.owner.holds_root and not (tier._taking_over and tier._taking_over.is_alive())


class Rank:
    """Saves to one URI, again and again."""

    def __init__(self, world, job, process):
        self.world = world
        self.job = job
        self.process = process
        self.rank = process.rank
        self.call = 0

    def run(self):
        with suppress(JobEnded):
            self.open()
            plan = self.job.plan
            for index, action in enumerate(plan.actions):
                if plan.lock_step:
                    self.gather()
                if plan.late and plan.late[:2] == (self.rank, index):
                    self.world.count_fault("late rank", f"by {plan.late[2]:.1f} s")
                    self.world.scheduler.block(plan.late[2])
                self.call += 1
                self.act(action)
            self.settle()
            if self.job.last:
                self._recover()
        self.close()
        exit_normally()
        self.job.end([self.process])

    def gather(self, value=None):
        self.process.collectives += 1
        return self.job.gather(self.process.collectives, self.rank, value)

    def state(self, stamp):
        state = {"mine": sk.PerRank((*stamp, self.rank))}
        if "drop" in self.world.plan.sidecars and stamp[0] is not None:
            state["extra"] = {"moments": 1}
        if self.world.plan.incremental:
            state["slow"] = {"value": sk.PerRank(slow_value(stamp[2] or 0, self.rank))}
        if self.world.plan.small_disk:
            state["padding"] = sk.PerRank("x" * PADDING)
        return state

    def open(self):
        pass

    def settle(self):
        pass

    def close(self):
        pass

    def act(self, action):
        """Returns the error, if there was one."""
        world, collective = self.world, action == "overwrite"
        save = world.record.begin(self.job.number, self.call, self.call, "plain" if collective else "parts")
        report, error = world.call(
            f"save {self.call}",
            lambda: sk.save(
                LATEST, self.state(save.stamp), overwrite=True, collective=collective, timeout=TIMEOUT
            ),
        )
        if error is None:
            save.reports.append(report.committed)
            if collective:
                world.record.acknowledge(save, LATEST)
            elif len(save.reports) == world.plan.ranks:
                world.record.acknowledge(save, LATEST)
                world.judge.check_parts(save)
        return error

    def save_once_healthy(self):
        """Returns the errors of all ranks."""
        self.call += 1
        return self.errors(self.act(self.world.plan.workload))

    def errors(self, own):
        return [error for error in self.gather(own) if error]

    def _recover(self):
        world = self.world
        self.gather()
        self.job.aligned = True
        world.notify()
        world.wait_until(lambda: world.healthy)
        if errors := self.save_once_healthy():
            world.fail(SAVES_AGAIN, f"With no fault left and all ranks in step: {errors[0]!r}")
        self.job.recovered = True


class CheckpointerRank(Rank):
    """Saves steps with a Checkpointer."""

    def open(self):
        plan = self.world.plan
        rules = plan.rules | ({"metric": "los"} if self.job.plan.misspells_metric else {})
        durable = (
            sk.Tier(DURABLE, every_steps=plan.durable_every, keep_last=1) if plan.durable_every else None
        )
        self.restore_failed = False
        self.step = 0
        self.rollback = None
        self.saves = {}
        """The latest at each step."""
        self.unconfirmed = []
        self.process.globals["on_commit"] = self._committed
        root = f"zstd+{ROOT}" if self.job.plan.compresses else ROOT
        self.checkpointer = sk.Checkpointer(
            root, durable=durable, incremental=plan.incremental, timeout=TIMEOUT, **rules
        )

    def settle(self):
        _, error = self.world.call("wait", self.checkpointer.wait)
        if error is None:
            for save in self.unconfirmed:
                self.world.record.acknowledge(save, ROOT)
        self.unconfirmed.clear()
        return error

    def close(self):
        self.world.call("close", self.checkpointer.close, detail=True)

    def act(self, action):
        if action in ("restore", "rollback"):
            # A second try, since a job whose restore fails has nothing to go on with.
            if self._restore(action == "rollback") and self._restore(False):
                raise JobEnded
        elif action == "wait":
            self.settle()
        elif action == "delete":
            self._delete_oldest()
        elif action in ("plain save", "convert"):
            self._save_beside(action)
        else:
            self.step += action != "save again" or not self.step
            error = self._save(pin=action == "pin")
            if self.job.plan.retries and (self.errors(error) if self.job.plan.lock_step else error):
                self._save(pin=action == "pin")

    def save_once_healthy(self):
        world = self.world
        errors = [] if self.job.plan.actions else self._restore(False)
        errors = errors or self._save_highest()
        if self.job.number and any(isinstance(error, sk.RootTakenOverError) for error in errors):
            errors = self._restore(False) or self._save_highest()
        if errors and world.plan.small_disk:
            # Only a failed write shows that a request of an older job has since taken the room.
            errors = self._save_highest()
            if world.rolled_back:
                # The steps that a rollback leaves behind stay until its first commit, and so need room.
                return [error for error in errors if "no space" not in str(error)]
        return [] if errors and self.restore_failed and world.judge.excuses_failed_restore() else errors

    def _save_highest(self):
        self.call += 1
        self.step = self.gather(self.world.record.next_step())[0]
        return self.errors(self._save() or self.settle())

    def _committed(self, event):
        if save := self.saves.get(event.step):
            self.world.trace(
                f"hears that step {event.step} is committed ({event.tier})", detail=self.rank > 0
            )
            self.world.record.acknowledge(save, ROOT if event.tier == "main" else DURABLE)

    def _save(self, pin=False):
        world, step = self.world, self.step
        save = self.saves[step] = world.record.begin(
            *(self.job.number, self.call, step, "step"),
            job_restored=self.job.first_restore,
            rollback=self.rollback,
            pinned=pin,
            loss=world.random.random(),
        )
        if self.rank == 0:
            save.held_every_root = all(map(_is_taken_over, self.checkpointer._tiers))
        metrics = None if "evaluate" in world.plan.sidecars else {"loss": save.loss}
        started, error = world.call(
            f"save step {step}{', pinned' * pin}",
            lambda: self.checkpointer.save(step, self.state(save.stamp), metrics, pin=pin),
        )
        if error:
            # It may be the error of an earlier save, which `wait` will not raise again.
            self.unconfirmed.clear()
        elif started:
            self.unconfirmed.append(save)
        return error

    def _restore(self, rollback):
        """Returns the errors of all ranks."""
        world, wanted = self.world, None
        if self.saves:
            self.settle()
        if rollback:
            steps = world.call("steps", self.checkpointer.steps)[0] if self.rank == 0 else None
            wanted = self.gather(world.random.choice(steps[:-1]) if steps and steps[1:] else None)[0]
            world.rolled_back |= wanted is not None
        started = world.scheduler.now
        if self.job.first_restore is None:
            self.job.first_restore = started
        state = self.state((None, None, None))
        label = "restore" if wanted is None else f"restore step {wanted}"
        step, error = world.call(label, self.checkpointer.restore, state, wanted)
        outcomes = self.gather((step, error, state["mine"].value, started))
        errors = [error for _, error, _, _ in outcomes if error]
        self.restore_failed = bool(errors)
        if errors:
            return errors
        steps, _, stamps, starts = zip(*outcomes, strict=True)
        if len(set(steps)) > 1:
            world.fail(UNMIXED, f"The ranks restored the steps {steps}.")
        found = None if step is None else world.judge.identify(stamps, step)
        # Beside a writer, or from a stale listing, a restore cannot be sure to see the newest step.
        if wanted is None and not (world.overlapped or world.plan.listing_lag):
            world.judge.require_newest(found, "None.", before=min(starts))
        self.step = step or 0
        self.rollback = None if wanted is None else Rollback(wanted, min(starts))
        return []

    def _save_beside(self, action):
        """`sk.save` or `sk.convert` to a step above all others, while the Checkpointer is idle."""
        world, source = self.world, f"{ROOT}/step-{self.step}"
        self.settle()
        self.gather()
        self.step = step = self.gather(world.record.next_step())[0]
        uri, converts = f"{ROOT}/step-{step}", action == "convert"
        save = world.record.begin(self.job.number, self.call, step, "convert" if converts else "plain")
        if not converts:
            state = self.state(save.stamp)
            report, _ = world.call(f"sk.save step {step}", lambda: sk.save(uri, state, timeout=TIMEOUT))
        elif self.rank == 0:
            label = f"convert {source} to step {step}"
            report, _ = world.call(label, lambda: sk.convert(source, uri, timeout=TIMEOUT))
        else:
            report = None
        if report and all(other is save or other.step < step for other in world.record.saves):
            world.record.acknowledge(save, ROOT)
        self.gather()

    def _delete_oldest(self):
        """`sk.delete` of a step that an acknowledged one has followed, while the Checkpointer is idle."""
        world = self.world
        self.settle()
        self.gather()
        steps = world.call("steps", self.checkpointer.steps)[0] if self.rank == 0 else None
        # The call requires that nothing saves to its URI, now or when a delayed request of it arrives.
        may_go_back = {"rollback", "restore"}.intersection(self.job.plan.actions[self.call :])
        is_alone = self.job.last and not world.overlapped and not may_go_back
        if steps and steps[1:] and world.record.only_save(steps[-1]) and is_alone:
            world.record.deletes.add(steps[0])
            world.call(f"delete step {steps[0]}", sk.delete, f"{ROOT}/step-{steps[0]}")
        self.gather()
