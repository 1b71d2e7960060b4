"""Makes `Accelerator.save_state` and `load_state` use Shardkeep."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar

import shardkeep as sk
from shardkeep.integrations.mixing import Mixin, mix_in
from shardkeep.integrations.named_saves import NamedSaves
from shardkeep.integrations.one_host import options_for

__all__ = ["attach"]

T = TypeVar("T")


def attach(
    accelerator: T,
    *,
    background: bool = False,
    timeout: float = 600,
    options: Mapping[str, Any] | None = None,
) -> T:
    """Make `accelerator` save and load its state with Shardkeep, and return it."""
    target: Any = accelerator
    if target.distributed_type in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise sk.CheckpointError(f"Shardkeep cannot save the state of {target.distributed_type.value}.")
    mix_in(target, _Accelerator)
    target._saves = NamedSaves(background, timeout, options)
    return accelerator


class _Epoch:
    """The attributes of a prepared loader, or of its sampler, that choose the order of an epoch."""

    def __init__(self, holder: object) -> None:
        self._holder = holder

    def state_dict(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self._holder).items()
            if name in ("iteration", "epoch", "initial_seed")
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._holder).update(state)


class _Accelerator(Mixin):  # type: ignore[misc]
    _saves: NamedSaves

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **_: Any) -> str:
        project = self.project_configuration
        numbered = project.automatic_checkpoint_naming
        uri = f"{self._root}/step-{project.iteration}" if numbered else os.fspath(output_dir)
        # A hook saves a model in its own way, and then takes that model's weights out of the list.
        weights: list[Any] = [
            model.state_dict() if self._save_model_state_pre_hook else {} for model in self._models
        ]
        left = list(weights)
        for hook in self._save_model_state_pre_hook.values():
            if "://" not in uri:
                os.makedirs(uri, exist_ok=True)
            hook(self._models, left, uri)
        kept = [
            model for model, own in zip(self._models, weights, strict=True) if any(own is w for w in left)
        ]
        if numbered:
            self._save_step(project.iteration, self._state(kept))
        else:
            self._saves.save(uri, self._state(kept))
        project.iteration += 1
        return uri

    def _save_step(self, step: int, state: dict[str, Any]) -> None:
        try:
            self._checkpointer.save(step, state)
        except sk.CheckpointExistsError as error:
            raise sk.CheckpointExistsError(
                f"Cannot save checkpoint {step}: {self._root} already has that one or a later one. To go on "
                "from there, call accelerator.load_state() first. For a new run, use another project_dir."
            ) from error
        if not self._saves.background:
            self._checkpointer.wait()

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **keywords: Any) -> None:
        sk.wait()
        project, step = self.project_configuration, None
        if input_dir is None and project.automatic_checkpoint_naming:
            step = self._checkpointer.restore({})
        uri = os.path.expanduser(input_dir or "") if step is None else f"{self._root}/step-{step}"
        if not uri or os.path.isfile(os.path.join(uri, "random_states_0.pkl")):
            super().load_state(input_dir, load_kwargs, **keywords)
            return
        models = list(self._models)
        for hook in self._load_model_state_pre_hook.values():
            hook(models, uri)
        state = self._state(models)
        if project.automatic_checkpoint_naming and (own := uri.removeprefix(f"{self._root}/step-")).isdigit():
            # The newest step may turn out to be damaged. A hook has already read its folder, though.
            may_fall_back = step is not None and not self._load_model_state_pre_hook
            project.iteration = (
                self._checkpointer.restore(state, None if may_fall_back else int(own)) or 0
            ) + 1
        else:
            self._saves.load(uri, state)
        self.step = state["step"]

    def end_training(self) -> None:
        try:
            sk.wait()
            if checkpointer := self.__dict__.pop("_checkpointer", None):
                checkpointer.close()
        finally:
            super().end_training()

    @property
    def _root(self) -> str:
        return f"{self.project_configuration.project_dir}/checkpoints"

    @cached_property
    def _checkpointer(self) -> sk.Checkpointer:
        limit, saves = self.project_configuration.total_limit, self._saves
        options = options_for(self._root, saves.options)
        return sk.Checkpointer(self._root, keep_last=limit, timeout=saves.timeout, options=options)

    def _state(self, models: list[Any]) -> dict[str, Any]:
        loaders = [
            {"order": [_Epoch(part) for part in (loader, loader.get_sampler()) if part is not None]}
            | ({"position": sk.PerRank(loader)} if getattr(loader, "use_stateful_dataloader", False) else {})
            for loader in self._dataloaders
        ]
        return {
            **{f"model_{n}" if n else "model": m for n, m in enumerate(self._models) if m in models},
            **{f"optimizer_{n}" if n else "optimizer": each for n, each in enumerate(self._optimizers)},
            "schedulers": self._schedulers,
            "loaders": loaders,
            "registered": self._custom_objects,
            "step": self.step,
            "rng": sk.RNG(),
            **({"scaler": self.scaler} if self.scaler else {}),
        }
