"""Makes a Lightning `Trainer` or `Fabric` save and load its checkpoints with Shardkeep."""

import copy
import os
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import fsspec

import shardkeep as sk
from shardkeep.integrations.mixing import Mixin, mix_in
from shardkeep.integrations.named_saves import NamedSaves, top_level_keys

__all__ = ["attach", "load_from_checkpoint"]

T = TypeVar("T")

_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"
_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_MANIFEST = "/shardkeep.json"


def attach(
    trainer: T,
    *,
    background: bool | None = None,
    timeout: float = 600,
    options: Mapping[str, Any] | None = None,
) -> T:
    """Make `trainer`, a `Trainer` or a `Fabric`, use Shardkeep, and return it. Call this before it runs.

    By default a `Trainer` saves in the background, and a `Fabric` does not.
    """
    target: Any = trainer
    strategy, is_fabric = target.strategy, _is_a(target, "Fabric")
    if any(kind.__name__.startswith(("DeepSpeed", "XLA")) for kind in type(strategy).__mro__):
        raise sk.CheckpointError(f"Shardkeep cannot save the state of a {type(strategy).__name__}.")
    callbacks = [] if is_fabric else [c for c in target.callbacks if _is_a(c, "ModelCheckpoint")]
    # Each of these saves at the same step, and should not wait for the one before it.
    at_once = sum((callback.save_top_k != 0) + (callback.save_last is True) for callback in callbacks)
    options = {"max_in_flight": max(at_once, 1), **(options or {})}
    if any(
        _is_a(c, "StochasticWeightAveraging", "WeightAveraging") for c in getattr(target, "callbacks", ())
    ):
        # These replace the weights between a save and the next step.
        options["staging"] = "blocking"
    background = not is_fabric if background is None else background
    strategy.shardkeep = NamedSaves(background, timeout, options, getattr(strategy, "num_nodes", 1) == 1)
    mix_in(strategy, _FabricStrategy if is_fabric else _TrainerStrategy)
    for callback in callbacks:
        mix_in(callback, _ModelCheckpoint)
    return trainer


def load_from_checkpoint(
    module_class: type[T],
    uri: str | os.PathLike[str],
    *,
    strict: bool | None = None,
    options: Mapping[str, Any] | None = None,
    **hyperparameters: Any,
) -> T:
    """Like `module_class.load_from_checkpoint`, on the CPU and in this process alone."""
    sk.wait()
    options = {"on_resize": "first", **(options or {})}
    checkpoint = dict.fromkeys(set(top_level_keys(sk.inspect(uri, options=options))) - {_OPTIMIZERS})
    sk.load(uri, checkpoint, group=sk.ALONE, options=options)
    saving = _imported(module_class, "core.saving")
    module: T = saving._load_state(module_class, checkpoint, strict=strict, **hyperparameters)
    return module


def _is_a(instance: object, *names: str) -> bool:
    """Compare classes by name, because each of Lightning's packages has its own copy of them."""
    kinds = (kind for kind in type(instance).__mro__ if kind.__module__.partition(".")[0] in _PACKAGES)
    return any(kind.__name__ in names for kind in kinds)


def _imported(module_class: type, name: str) -> Any:
    """Import a module from the package, `lightning.pytorch` or `pytorch_lightning`, that the class uses."""
    packages = {kind.__module__.partition(".")[0] for kind in module_class.__mro__}
    package = "pytorch_lightning" if "pytorch_lightning" in packages else "lightning.pytorch"
    return import_module(f"{package}.{name}")


def _files(path: str) -> Any:
    return fsspec.url_to_fs(path)[0]


def _is_lightnings(path: str) -> bool:
    """Whether Lightning itself wrote this checkpoint: a file, or a folder of a sharded strategy."""
    files = _files(path)
    return bool(files.isfile(path) or files.isfile(f"{path}/meta.pt"))


def _saved_keys(strategy: Any, path: str) -> list[str] | None:
    """Collective: return the top-level keys, or None for a checkpoint that Lightning must load."""
    keys: list[str] | Exception | None = None
    if strategy.is_global_zero:
        try:
            if not _is_lightnings(path):
                keys = top_level_keys(sk.inspect(path, options=strategy.shardkeep.options))
        except Exception as error:
            keys = error
    agreed: list[str] | Exception | None = strategy.broadcast(keys)
    if isinstance(agreed, Exception):
        raise agreed
    return agreed


class _TrainerStrategy(Mixin):  # type: ignore[misc]
    """Saves the live module and optimizers in place of their state dicts, so they load in any sharding."""

    shardkeep: NamedSaves
    restore_checkpoint_after_setup = True
    _weights: Mapping[str, Any] = {}
    """The state dict that was last given to Lightning, whose hooks may change it."""
    _loaded: frozenset[str] = frozenset()
    """The parts of the checkpoint that are already in the live objects."""

    def lightning_module_state_dict(self) -> dict[str, Any]:
        weights: dict[str, Any] = self.lightning_module.state_dict()
        self._weights = dict(weights)
        return weights

    def optimizer_state(self, optimizer: Any) -> Any:
        return getattr(optimizer, "_optimizer", optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise sk.CheckpointError("Give storage_options to attach(), in its options.")
        module, given, self._weights = self.lightning_module, self._weights, {}
        weights = checkpoint.get(_WEIGHTS, {})
        if weights.keys() == given.keys() and all(weights[key] is given[key] for key in given):
            checkpoint = checkpoint | {_WEIGHTS: module}
        # A save through the link that save_last="link" left would replace the checkpoint that it points to.
        if self.is_global_zero and os.path.islink(filepath):
            os.remove(filepath)
        # A name with a metric in it may differ between ranks.
        path = self.broadcast(os.fspath(filepath))
        self.shardkeep.save(path, checkpoint, may_continue=module.trainer.state.status == "running")

    def on_validation_start(self) -> None:
        # A callback may now swap in averaged weights.
        self.shardkeep.await_staging()
        super().on_validation_start()

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            path = os.fspath(filepath)
            if os.path.islink(path):
                self.shardkeep.after_commit(partial(os.remove, path))
            elif _files(path).isfile(path):
                self.shardkeep.after_commit(partial(_files(path).rm, path))
            else:
                self.shardkeep.drop(path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self.shardkeep.wait()
        checkpoint_path = os.fspath(checkpoint_path).removesuffix(_MANIFEST)
        module, path, self._loaded = (
            self.lightning_module,
            self.broadcast(os.fspath(checkpoint_path)),
            frozenset(),
        )
        if (keys := _saved_keys(self, path)) is None:
            return super().load_checkpoint(path, weights_only)  # type: ignore[no-any-return]
        checkpoint: dict[str, Any] = dict.fromkeys(key for key in keys if key != _OPTIMIZERS)
        fitting = _OPTIMIZERS in keys and module.trainer.state.fn == "fit"
        optimizers = {_OPTIMIZERS: list(self.optimizers)} if fitting else {}
        # A hook may change the saved weights, so it gets a copy of them, which the module then loads.
        is_overridden = _imported(type(module), "utilities.model_helpers").is_overridden
        hooked = any(
            is_overridden("on_load_checkpoint", each) for each in (module, *module.trainer.callbacks)
        )
        # The module is loaded in any case, because the optimizers' state is stored by parameter name.
        checkpoint |= {_WEIGHTS: module, **({} if hooked else optimizers)}
        lenient = [_WEIGHTS] if hooked or not module.strict_loading else []
        report = self.shardkeep.load(path, checkpoint, allow_missing=lenient, allow_unexpected=lenient)
        self._loaded = frozenset({_OPTIMIZERS} if hooked else {_OPTIMIZERS, _WEIGHTS})
        weights = module.state_dict()
        if hooked:
            missing = {key.removeprefix(f"{_WEIGHTS}.") for key in report.missing}
            weights = {key: item for key, item in weights.items() if key not in missing}
            if optimizers:
                # If a hook has removed a weight's key, the optimizers' state lacks that name too.
                named = {_WEIGHTS: weights if missing else module}
                self.shardkeep.load(path, optimizers | named, allow_unexpected=lenient)
            weights = copy.deepcopy(weights)
            if extra := [key for key in report.unexpected if key.startswith(f"{_WEIGHTS}.")]:
                weights |= sk.read(path, extra, options=self.shardkeep.options)[_WEIGHTS]
        return checkpoint | optimizers | {_WEIGHTS: weights}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self._loaded:
            super().load_model_state_dict(checkpoint, strict)
        elif _WEIGHTS not in self._loaded:
            self.lightning_module.load_state_dict(checkpoint[_WEIGHTS], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not self._loaded:
            super().load_optimizer_state_dict(checkpoint)

    def teardown(self) -> None:
        try:
            self.shardkeep.wait()
        finally:
            super().teardown()


class _ModelCheckpoint(Mixin):  # type: ignore[misc]
    """Lets `ModelCheckpoint` see saves that are still running, and overlook those that were killed."""

    def file_exists(self, filepath: Any, trainer: Any) -> bool:
        saves, path = trainer.strategy.shardkeep, os.fspath(filepath)
        exists = trainer.is_global_zero and (saves.is_saving(path) or _is_whole(saves, path))
        return bool(trainer.strategy.reduce_boolean_decision(exists, all=False))

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        # Lightning lists a bucket's objects without their scheme.
        scheme, found, _ = str(getattr(self, "dirpath", "")).rpartition("://")
        listed = super()._find_last_checkpoints(trainer)
        paths = [
            path for name in listed if _is_whole(trainer.strategy.shardkeep, path := scheme + found + name)
        ]
        # Lightning chooses by modification time, which a folder in a bucket lacks, so it gets the manifest.
        return {path + _MANIFEST if _files(path).isfile(path + _MANIFEST) else path for path in paths}

    def on_train_start(self, trainer: Any, module: Any) -> None:
        super().on_train_start(trainer, module)
        # A folder cannot replace the last.ckpt that Lightning wrote, so the next version's name is used.
        last = vars(self)["last_model_path"]
        if trainer.strategy.broadcast(bool(last) and not os.path.islink(last) and _is_lightnings(last)):
            self.last_model_path = ""

    @staticmethod
    def _link_checkpoint(trainer: Any, filepath: str, linkpath: str) -> None:
        if trainer.is_global_zero:
            trainer.strategy.shardkeep.after_commit(partial(_link, filepath, linkpath))


def _is_whole(saves: NamedSaves, path: str) -> bool:
    """Whether a save to `path` has committed. A damaged one counts, so that a load reports it."""
    try:
        return _is_lightnings(path) or saves.inspect(path) is not None
    except sk.CorruptCheckpointError:
        return True


def _link(target: str, link: str) -> None:
    if os.path.abspath(target) != os.path.abspath(link):
        if not os.path.islink(link) and os.path.isdir(link):
            sk.delete(link)
        os.symlink(os.path.relpath(target, os.path.dirname(link)), temporary := f"{link}.{uuid.uuid4().hex}")
        os.replace(temporary, link)


class _FabricStrategy(Mixin):  # type: ignore[misc]
    shardkeep: NamedSaves

    def save_checkpoint(
        self,
        path: Any,
        state: Mapping[str, Any],
        storage_options: Any = None,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        state = dict(state)
        for key, keeps in (filter or {}).items():
            items = state[key].state_dict() if hasattr(state[key], "state_dict") else state[key]
            state[key] = {name: item for name, item in items.items() if keeps(name, item)}
        self.shardkeep.save(self.broadcast(os.fspath(path)), state)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> Any:
        sk.wait()
        path = self.broadcast(os.fspath(path))
        if not isinstance(state, dict | None) or (keys := _saved_keys(self, path)) is None:
            return super().load_checkpoint(path, state, strict, weights_only)
        state = {} if state is None else state
        loaded, lenient = dict.fromkeys(keys) | state, [] if strict else ["*"]
        self.shardkeep.load(path, loaded, allow_missing=lenient, allow_unexpected=lenient)
        state.update({key: loaded.pop(key) for key in state})
        return loaded
