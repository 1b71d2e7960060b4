"""Makes a transformers `Trainer`, or a subclass such as TRL's, checkpoint with Shardkeep."""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import shardkeep as sk
from shardkeep.integrations.mixing import Mixin, mix_in
from shardkeep.integrations.one_host import options_for

__all__ = ["attach"]

T = TypeVar("T")

_STATE_FILE = "trainer_state.json"


def attach(
    trainer: T,
    root: str | os.PathLike[str] | None = None,
    *,
    background: bool = True,
    timeout: float = 600,
    options: Mapping[str, Any] | None = None,
) -> T:
    """Make `trainer` keep its checkpoints as the steps of `root`, by default its `output_dir`. Return it."""
    target: Any = trainer
    if target.is_deepspeed_enabled:
        raise sk.CheckpointError("Shardkeep cannot save the state of DeepSpeed.")
    if target.args.push_to_hub and target.args.hub_strategy != "end":
        raise sk.CheckpointError('The Trainer cannot push Shardkeep\'s checkpoints. Set hub_strategy="end".')
    mix_in(target, _Trainer)
    # The Trainer itself saves only rank 0's copy of whatever is not sharded.
    options = {"on_resize": "first", **(options or {})}
    target._settings = _Settings(os.fspath(root) if root else None, background, timeout, options)
    return trainer


@dataclasses.dataclass(frozen=True)
class _Settings:
    root: str | None
    background: bool
    timeout: float
    options: Mapping[str, Any]

    def keywords(self, uri: str) -> dict[str, Any]:
        return {"timeout": self.timeout, "options": options_for(uri, self.options)}


@dataclasses.dataclass
class _Run:
    """One call of `train`."""

    root: str
    checkpointer: sk.Checkpointer
    settings: _Settings
    source: int | str | None = None
    """The step of `root`, or the URI, that Shardkeep resumes from."""
    may_fall_back: bool = False
    saved: set[int] = dataclasses.field(default_factory=set)

    def uri(self, step: int) -> str:
        return f"{self.root}/step-{step}"

    def load(self, state: dict[str, Any]) -> None:
        if isinstance(self.source, str):
            sk.load(self.source, state, **self.settings.keywords(self.source))
        else:
            self.source = self.checkpointer.restore(state, self.source)


class _FellBack(Exception):
    """Starts `train` again with an earlier step's trainer state, since the Trainer has used a later one."""


class _Trainer(Mixin):  # type: ignore[misc]
    _settings: _Settings
    _run: _Run | None = None

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        root = (self._settings.root or self._get_output_dir(trial)).removesuffix("/")
        with (
            sk.Checkpointer(root, **self._retention(), **self._settings.keywords(root)) as steps,
            tempfile.TemporaryDirectory() as folder,
        ):
            self._run = _Run(root, steps, self._settings)
            try:
                state = self._find_source(resume_from_checkpoint)
                self._run.may_fall_back = resume_from_checkpoint is True
                while state is not None:
                    # The Trainer reads its state from a file in the folder that it resumes from.
                    Path(folder, _STATE_FILE).write_text(state, "utf-8")
                    try:
                        return super().train(folder, trial, *args, **kwargs)
                    except _FellBack as earlier:
                        state = earlier.args[0]
                return super().train(resume_from_checkpoint, trial, *args, **kwargs)
            finally:
                self._run = None

    def _retention(self) -> dict[str, Any]:
        if not self.args.save_total_limit or self.args.save_total_limit < 0:
            return {}
        best = {
            "keep_best": 1,
            "metric": self._metric,
            "mode": "max" if self.args.greater_is_better else "min",
        }
        return {"keep_last": self.args.save_total_limit, **(best if self._metric else {})}

    @property
    def _metric(self) -> str | None:
        name = self.args.metric_for_best_model
        return f"eval_{name.removeprefix('eval_')}" if name else None

    def _find_source(self, resume: Any) -> str | None:
        """Return the saved trainer state as JSON, or None if there is nothing for Shardkeep to resume."""
        run = self._run
        assert run is not None
        path = None if isinstance(resume, bool | None) else os.fspath(resume).removesuffix("/")
        if path and not os.path.isfile(os.path.join(path, _STATE_FILE)):
            own = re.fullmatch(r"(.*)/step-(\d+)", path)
            is_own = own and os.path.abspath(own[1]) == os.path.abspath(run.root)
            run.source = int(own[2]) if own and is_own else path
        if resume is not True and not isinstance(run.source, int):
            if (newest := run.checkpointer.restore({})) is not None:
                raise sk.CheckpointExistsError(
                    f"{run.root} has checkpoints up to step {newest}. To go on from there, pass "
                    "resume_from_checkpoint=True. For a new run, use another output_dir."
                )
            if run.source is None:
                return None
        run.load(saved := {"trainer": None})
        return saved["trainer"]

    @property
    def _resumes(self) -> bool:
        return self._run is not None and self._run.source is not None

    def _weights(self) -> Any:
        """Return the model, or of a PEFT model only what training can change."""
        return sk.Trainable(self.model) if getattr(self.model, "peft_config", None) else self.model

    def _training_state(self) -> dict[str, Any]:
        state = {
            "optimizer": self.optimizer,
            "scheduler": self.lr_scheduler,
            "scaler": self.accelerator.scaler,
        }
        present = {
            key: item for key, item in state.items() if item is not None and not self.args.save_only_model
        }
        return {"model": self._weights(), **present}

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        from transformers.trainer_callback import ExportableState

        run, step, best = self._run, self.state.global_step, self.state.best_global_step
        assert run is not None
        self.store_flos()
        if best in (step, *run.saved):
            self.state.best_model_checkpoint = run.uri(best)
        # The Trainer saves its last step twice if that also ends an epoch.
        if step in run.saved:
            return
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                kept = self.state.stateful_callbacks
                name = type(callback).__name__
                kept[name] = (
                    [*kept[name], callback.state()] if isinstance(kept[name], list) else callback.state()
                )
        state = {
            **self._training_state(),
            "rng": sk.RNG(),
            "trainer": json.dumps(dataclasses.asdict(self.state)),
        }
        metrics = {self._metric: self.state.best_metric} if self._metric and best == step else None
        run.checkpointer.save(step, state, metrics)
        run.saved.add(step)
        if not self._settings.background:
            run.checkpointer.wait()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # The weights load together with the optimizer, whose state is stored by parameter name.
        if not self._resumes:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._run is None or not self._resumes:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        expected, state = self._run.source, {**self._training_state(), "trainer": None}
        if self._run.may_fall_back:
            self._run.source, self._run.may_fall_back = None, False
        self._run.load(state)
        if self._run.source != expected:
            raise _FellBack(state["trainer"])
        self._run.saved.update(self._run.checkpointer.steps())
        self._run.saved = {step for step in self._run.saved if step <= self.state.global_step}
        if self.state.best_global_step in self._run.saved:
            self.state.best_model_checkpoint = self._run.uri(self.state.best_global_step)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._run is not None and self._resumes:
            self._run.load({"rng": sk.RNG()})
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if os.path.isfile(os.path.join(best, _STATE_FILE)):
            super()._load_best_model()
            return
        if self._run is not None:
            self._run.checkpointer.wait()
        sk.load(best, {"model": self._weights()}, **self._settings.keywords(best))
