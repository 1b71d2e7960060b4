"""Makes torchtitan 0.3 or 0.4 checkpoint with Shardkeep."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch

import shardkeep as sk
from shardkeep.integrations.mixing import Mixin

__all__ = ["attach"]

T = TypeVar("T")

_STOCK_MANAGERS = ("CheckpointManager", "TorchCheckpointingManager")


def attach(
    config: T, *, background: bool = True, timeout: float = 600, options: Mapping[str, Any] | None = None
) -> T:
    """Replace the checkpoint manager in a trainer's `config`, keeping its settings. Return `config`."""
    from torchtitan.components.checkpointer import CheckpointManager

    field = "checkpointer" if hasattr(config, "checkpointer") else "checkpoint"
    stock = getattr(config, field, None)
    if stock is None:
        raise sk.CheckpointError(f"config.{field} is not set. Set it first, as you would without Shardkeep.")
    if not issubclass(stock._owner, _Manager) and stock._owner.__name__ not in _STOCK_MANAGERS:
        raise sk.CheckpointError(f"Shardkeep cannot take the place of {stock._owner.__name__}.")

    # torchtitan itself saves only rank 0's copy of whatever is not sharded.
    defaults = {"on_resize": "first", "staging": "overlapped" if background else "blocking"}

    # The arguments are class attributes and not fields, because torchtitan prints and uploads the fields of
    # its config, and `options` may hold credentials.
    class ShardkeepManager(_Manager, CheckpointManager):  # type: ignore[misc]
        in_background = background
        keywords: ClassVar = {"timeout": timeout, "options": defaults | dict(options or {})}

        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(CheckpointManager.Config):  # type: ignore[misc]
            pass

    settings = {each.name: getattr(stock, each.name) for each in dataclasses.fields(stock)}
    setattr(config, field, ShardkeepManager.Config(**settings))
    return config


class _Manager(Mixin):  # type: ignore[misc]
    """Stores the keys that torchtitan's own manager stores: the model's are at the top level."""

    in_background: ClassVar[bool]
    keywords: ClassVar[dict[str, Any]]
    _steps: sk.Checkpointer | None = None

    def __init__(self, config: Any, **parts: Any) -> None:
        # With these settings, the base class starts no deleting thread and no process group.
        super().__init__(dataclasses.replace(config, keep_latest_k=0, async_mode="disabled"), **parts)
        if getattr(config, "enable", True):
            self._steps = sk.Checkpointer(
                self.folder, keep_last=config.keep_latest_k or None, **self.keywords
            )

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        if self._steps is None:
            return False
        wanted = None if step == -1 else step
        newest = self._newest_step(self._steps, for_training=wanted is None or not self.load_only)
        if newest is None and wanted is None:
            return self._load_initial()
        # Step 0 is a seed checkpoint, of which torchtitan loads only the model.
        state = self._state(model_only=(newest if wanted is None else wanted) == 0)
        self._steps.restore(state, wanted, rename=self._rename(state), allow_unexpected=["*"])
        self._apply(state)
        return True

    def maybe_wait_for_staging(self) -> None:
        if self._steps:
            self._steps.staged.result()

    def maybe_wait_for_saving(self) -> None:
        if self._steps:
            self._steps.wait()

    @torch.no_grad()
    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if self._steps is None or not self._should_save(curr_step, last_step):
            return False
        exports = last_step and self.last_save_model_only
        state = self._exported() if exports else self._flattened_model_states_sd()
        if last_step and self.last_save_in_hf:
            self._steps.wait()
            options = self.keywords["options"] | {"weight_map": self.sd_adapter.fqn_to_index_mapping}
            uri = _in_hf_format(self._create_checkpoint_id(curr_step))
            sk.save(uri, self.sd_adapter.to_hf(state), **self.keywords | {"options": options})
            return True
        exempt = getattr(self, "purge_exempt", None)
        self._steps.save(curr_step, state, pin=bool(exempt and exempt(curr_step)))
        if last_step or not self.in_background:
            self._steps.wait()
        return True

    def _close(self) -> None:
        if self._steps:
            self._steps.close()

    def _newest_step(self, steps: sk.Checkpointer, for_training: bool) -> int | None:
        """Raises if the newest step is a final export, which further training would replace or prune."""
        probe = {"train_state": None}
        newest = steps.restore(probe, allow_missing=["train_state"], allow_unexpected=["*"])
        if newest and probe["train_state"] is None and for_training:
            raise sk.CheckpointError(
                f"{self._create_checkpoint_id(newest)} holds only the model of a finished run, so training "
                f"cannot resume from it. To go on from an earlier step, move it out of {self.folder}."
            )
        return newest

    def _load_initial(self) -> bool:
        source = self.initial_load_path
        if not source and not self.initial_load_in_hf:
            return False
        state = self._state(self.initial_load_model_only)
        if not self.initial_load_in_hf:
            sk.load(source, state, rename=self._rename(state), allow_unexpected=["*"], **self.keywords)
        elif self.sd_adapter is None:
            raise sk.CheckpointError("initial_load_in_hf is set, but this model has no state-dict adapter.")
        elif self.initial_load_in_hf_quantized:
            self._load_quantized(source, state)
            state = self._state(model_only=True)
        else:
            published = self.sd_adapter.to_hf(state)
            uri = _in_hf_format(source or self.sd_adapter.hf_assets_path)
            sk.load(uri, published, allow_unexpected=["*"], **self.keywords)
            state = self.sd_adapter.from_hf(published)
        self._apply(state)
        return True

    def _load_quantized(self, source: str, weights: dict[str, Any]) -> None:
        """Use torchtitan's own loader, because each model's adapter has a reader for its quantized files."""
        if hasattr(self, "dcp_load"):
            self.dcp_load(weights, source, from_hf=True, from_quantized=True)
        else:
            self._load_checkpoint({"model": self.states["model"]}, source, from_hf=True, from_quantized=True)

    def _state(self, model_only: bool) -> dict[str, Any]:
        if unknown := sorted(set(self.exclude_from_loading) - set(self.states)):
            raise sk.CheckpointError(
                f"exclude_from_loading names {unknown[0]!r}, but the state has only {', '.join(self.states)}."
            )
        names = ["model"] if model_only else [n for n in self.states if n not in self.exclude_from_loading]
        return dict(self._flattened_model_states_sd({name: self.states[name] for name in names}))

    @staticmethod
    def _rename(state: Mapping[str, Any]) -> Callable[[str], str] | None:
        """Return the `rename` for weights that were saved under "model", as torch-checkpointing does."""
        if any(key.startswith("model.") for key in state):
            return None
        return lambda key: key.removeprefix("model.")

    def _apply(self, state: dict[str, Any]) -> None:
        # A state-dict hook may have handed out copies, such as the parts of a fused weight.
        self.states["model"].load_state_dict(state)
        if "ema" in self.states and "ema" not in state:
            # An empty state makes the moving average start from the loaded weights.
            self.states["ema"].load_state_dict({})

    def _exported(self) -> dict[str, Any]:
        return {
            key: item.to(self.export_dtype) if torch.is_tensor(item) and item.is_floating_point() else item
            for key, item in self.states["model"].state_dict().items()
        }


def _in_hf_format(uri: str) -> str:
    return f"hf+{uri}" if "://" in uri else f"hf+file://{uri}"
