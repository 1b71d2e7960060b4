"""`PerRank`, `RNG` and `Trainable`, which say how a part of the state is saved."""

import random
import warnings
from collections.abc import Callable
from typing import Any, Literal

from shardkeep.errors import CheckpointError
from shardkeep.registry.options import parse_on_resize

OnResize = Literal["keep", "first"] | Callable[[list[Any], int, int], Any]


class PerRank:
    """Marks `value` as each rank's own. After a load, `.value` is what this rank saved.

    `value` may be anything that a state may hold; objects and tensors in it are restored in place.
    Loading on another world size raises `StateMismatchError`, unless `on_resize` (or the option of
    that name) is "keep" to leave the live value, "first" for the lowest rank's, or a function of
    (all saved values, rank, world size) that returns this rank's.

    With `group`, a process group or a device mesh, `value` belongs to this rank's position in that group, as
    a data loader belongs to a data-parallel rank. It then loads on any world size, and `on_resize` applies
    only when the size of the group changes.
    """

    def __init__(self, value: Any, on_resize: OnResize | None = None, *, group: Any = None) -> None:
        if on_resize is not None:
            try:
                parse_on_resize(on_resize)
            except ValueError as expected:
                raise CheckpointError(f"on_resize must be {expected}, not {on_resize!r}.") from None
        self.value = value
        self.on_resize = on_resize
        self._share = None if group is None else _position_in(group)

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


def share_of(marker: PerRank) -> tuple[int, int] | None:
    """Return this rank's position in the marker's group and the group's size, or None without a group."""
    return marker._share


def share_key(rank: int, size: int) -> str:
    """Return the key, below that of a `PerRank` with a group, of one position's value."""
    return f"rank_{rank}_of_{size}"


def _position_in(group: Any) -> tuple[int, int]:
    from torch.distributed import DeviceMesh, ProcessGroup

    if isinstance(group, ProcessGroup):
        return group.rank(), group.size()
    if not isinstance(group, DeviceMesh) or (coordinate := group.get_coordinate()) is None:
        raise CheckpointError(
            f"group must be a process group or a device mesh with this rank in it, not {group!r}."
        )
    position = 0
    for index, size in zip(coordinate, group.shape, strict=True):
        position = position * size + index
    return position, group.size()


class Trainable:
    """Saves only the trainable parameters and the buffers of `model`, with digests of its frozen parameters.

    A load of such a checkpoint, with or without this wrapper, needs the frozen weights to be in the model
    already. It raises `StateMismatchError`, naming those that differ. Every rank's state must have one.
    """

    def __init__(self, model: Any) -> None:
        from torch import nn

        if not isinstance(model, nn.Module):
            raise CheckpointError(f"Trainable takes an nn.Module, not {type(model).__name__}.")
        self.model = model


class RNG:
    """Put this in a state to save and restore this rank's Python, NumPy, torch and accelerator generators.

    They are restored after everything else. On another world size they keep their live state, with a warning.
    """

    def state_dict(self) -> dict[str, Any]:
        import numpy as np
        import torch

        numpy_state: Any = np.random.get_state(legacy=False)
        if numpy_state["bit_generator"] == "MT19937":
            # Use a list, because `torch.load(weights_only=True)` rejects a file that holds a NumPy array.
            numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
        state = {
            "python": random.getstate(),
            "numpy": numpy_state,
            "torch": torch.get_rng_state().numpy().tobytes(),
        }
        name, module = _accelerator()
        # Skip an accelerator that was never initialised: reading its state would initialise it.
        if module is not None and getattr(module, "is_initialized", lambda: True)():
            state["devices"] = {name: module.get_rng_state().numpy().tobytes()}
            # A process may use devices other than its current one, as a model that is split over them does.
            if (count := module.device_count()) > 1:
                each = [module.get_rng_state(index).numpy().tobytes() for index in range(count)]
                state["all_devices"] = {"current": module.current_device(), "states": each}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import numpy as np
        import torch

        def as_tensor(data: bytes) -> torch.Tensor:
            return torch.frombuffer(bytearray(data), dtype=torch.uint8)

        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(as_tensor(state["torch"]))
        name, module = _accelerator()
        for device, data in state.get("devices", {}).items():
            if device == name:
                # Initialise the device first. Otherwise CUDA queues the new state, and then applies an
                # earlier queued seed over it.
                module.get_rng_state()
                # Restore all devices only if the current device and the device count are as saved.
                every = state.get("all_devices")
                if every and (every["current"], len(every["states"])) == (
                    module.current_device(),
                    module.device_count(),
                ):
                    for index, saved in enumerate(every["states"]):
                        module.set_rng_state(as_tensor(saved), index)
                module.set_rng_state(as_tensor(data))
            else:
                warnings.warn(
                    f"The saved {device} generator is not restored: there is no such device.", stacklevel=2
                )


def _accelerator() -> tuple[str | None, Any]:
    import torch

    device = torch.accelerator.current_accelerator()
    module = getattr(torch, device.type, None) if device else None
    if device is None or module is None or not hasattr(module, "get_rng_state") or not module.is_available():
        return None, None
    return device.type, module
