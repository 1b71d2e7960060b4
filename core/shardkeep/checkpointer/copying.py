"""Copying the steps of one root to another."""

import logging
import time

import msgspec
from msgspec.structs import replace

from shardkeep.checkpointer.annotating import annotate
from shardkeep.checkpointer.history import Step, Timeline
from shardkeep.checkpointer.listing import list_steps
from shardkeep.checkpointer.root import Root
from shardkeep.checkpointer.step_removal import clear_unfinished, remove_step
from shardkeep.errors import (
    CheckpointChangedError,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    bullets,
)

logger = logging.getLogger("shardkeep")

_MAX_PASSES = 3
"""How often the source is listed, if its job keeps pruning steps before they are copied."""


def copy_steps(source: Root, target: Root, mirror: bool) -> list[int]:
    if source.place == target.place:
        raise CheckpointError(f"Cannot copy {source.uri} onto itself.")
    if not target.manageable:
        raise CheckpointError(f"The {target.format} format has no place for a run's pins and metrics.")
    for name in sorted(source.block_layers - target.block_layers):
        logger.warning("The copies go without the %s layer, which %s does not name.", name, target.uri)
    copied: list[int] = []
    for _ in range(_MAX_PASSES):
        one_pass = _Pass(source, target)
        one_pass.run()
        copied += one_pass.copied
        heading = f"These steps of {source.uri} were not copied, though any others were:"
        if one_pass.damage:
            raise CorruptCheckpointError.listing(heading, one_pass.damage + one_pass.unreadable)
        if one_pass.unreadable:
            raise CheckpointError(heading + bullets(one_pass.unreadable))
        if not one_pass.overtaken:
            if mirror:
                one_pass.delete_the_rest()
            return sorted(set(copied))
    raise CheckpointChangedError(
        f"The steps of {source.uri} are pruned faster than they are copied. Keep more, or copy inside follow."
    )


class _Pass:
    def __init__(self, source: Root, target: Root) -> None:
        self._source, self._target = source, target
        self._started = time.time()
        steps = [step for step in list_steps(source).steps if step.status != "incomplete"]
        if not steps:
            raise CheckpointNotFoundError(f"There are no steps in {source.place}.")
        timeline = Timeline.of(steps)
        # The newest step goes first. It matters most, and it records every rollback, so an interrupted copy
        # never resumes from a superseded step.
        self._steps = sorted(
            (step for step in steps if step.notes.pinned or not timeline.supersedes(step)),
            key=lambda step: (timeline.supersedes(step), -step.number),
        )
        self._present = {step.number: step for step in list_steps(target).steps}
        self.copied: list[int] = []
        self.damage: list[str] = []
        self.unreadable: list[str] = []
        self.overtaken = False
        """Whether a step was pruned or replaced before it was copied."""

    def run(self) -> None:
        for step in self._steps:
            self._require_room(step)
        for step in self._steps:
            there = self._present.get(step.number)
            try:
                if step.status != "committed":
                    found = self.unreadable if step.status == "unreadable" else self.damage
                    found.append(f"Step {step.number} is {step.status}: {step.problem}")
                elif there and step.is_same_save(there) and self._is_sound(there):
                    self._update_marks(step, there)
                else:
                    self._copy(step, there)
            except (CheckpointNotFoundError, CheckpointChangedError):
                self.overtaken = True
            except CorruptCheckpointError as error:
                self.damage.append(f"Step {step.number}: {error}")

    def delete_the_rest(self) -> None:
        """Delete the copies of steps that the source no longer has, or has superseded."""
        steps = list_steps(self._target).steps
        timeline, wanted = Timeline.of(steps), {step.number for step in self._steps}
        for step in steps:
            # A live copy above the source's newest step shows that the source has lost that step, or that
            # its listing lags. The copy may then be the only one.
            is_behind = step.number < self._steps[0].number or timeline.supersedes(step)
            is_kept = step.number in wanted or step.notes.pinned or step.marks.held
            if is_behind and not is_kept and self._is_copy(step) and self._is_gone(step, timeline):
                remove_step(self._target, step.number, step, before=self._started)

    def _is_gone(self, step: Step, timeline: Timeline) -> bool:
        return timeline.supersedes(step) or not step.is_same_save(self._source.step(step.number))

    def _is_sound(self, there: Step) -> bool:
        """A copy lacks objects if an interrupted call's commit arrived after the next had cleared them."""
        return not self._is_copy(there) or self._target.is_whole(there, None)

    def _is_copy(self, step: Step) -> bool:
        return step.status == "committed" and step.notes.origin == self._source.place

    def _require_room(self, step: Step) -> None:
        there = self._present.get(step.number)
        if step.status != "committed" or there is None or there.status == "incomplete":
            return
        if not step.is_same_save(there) and not self._is_copy(there):
            uri = self._target.uri
            raise CheckpointExistsError(
                f"{uri} has a step {step.number} that is no copy from {self._source.uri}, or is damaged. "
                f"Copy to another root, or remove that step with: shardkeep prune {uri} --delete "
                f"{step.number} --yes"
            )

    def _update_marks(self, step: Step, there: Step) -> None:
        metrics = {
            name: value for name, value in step.notes.metrics.items() if name not in there.notes.metrics
        }
        if there.format == self._target.format and (metrics or step.notes.pinned > there.notes.pinned):
            annotate(self._target, there, metrics, step.notes.pinned)

    def _copy(self, step: Step, there: Step | None) -> None:
        from shardkeep.operations.convert import convert

        source, target = self._source, self._target
        if there and there.status == "incomplete" and there.removable:
            clear_unfinished(target, there, self._started)

        def confirm() -> None:
            if not step.is_same_save(source.step(step.number)):
                raise CheckpointChangedError(f"{source.uri_of(step.number)} was replaced or removed.")

        # The copy keeps what places the step in its run's history. Epochs belong to the source's root.
        notes = replace(step.notes, epoch=0, repeated=False, created=step.modified, origin=source.place)
        convert(
            source.uri_to_load(step),
            target.uri_of(step.number),
            overwrite=there is not None and there.status == "committed",
            timeout=source.timeout,
            src_options=source.given,
            dst_options=target.given,
            notes=msgspec.to_builtins(notes),
            confirm=confirm,
        )
        self.copied.append(step.number)
