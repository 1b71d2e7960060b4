"""`Tier`: the settings of a second, durable root that gets some of the steps."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from shardkeep.checkpointer.retention import Retention, require_count
from shardkeep.errors import CheckpointError
from shardkeep.registry.options import CORE_OPTIONS
from shardkeep.registry.uri import UriLike

_OF_THE_SNAPSHOT = {"dtype", "allow_pickle", "compare_copies", "executor", "max_in_flight"}


@dataclass(frozen=True)
class Tier(Retention):
    """A `Checkpointer`'s durable root, with its own retention. It gets a step every `every_steps`.

    The keywords mean what the `Checkpointer`'s do. `options` are for this root's backends. The
    `Checkpointer`'s core options, other than `storage_options`, apply here too.
    """

    root: UriLike
    _: KW_ONLY
    every_steps: int
    options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("every_steps", 0 if self.every_steps is None else self.every_steps)
        if not isinstance(self.options, Mapping | None):
            raise CheckpointError(f"options must be a mapping, not {type(self.options).__name__}.")
        if shared := sorted(_OF_THE_SNAPSHOT.intersection(self.options or ())):
            raise CheckpointError(
                f"Both roots are written from one snapshot, so give {', '.join(shared)} to the Checkpointer."
            )


def options_of(tier: Tier, main: Mapping[str, Any]) -> dict[str, Any]:
    """The tier's own options, over those that it takes from the main root."""
    inherited = {option.name for option in CORE_OPTIONS} - {"storage_options"}
    return {name: value for name, value in main.items() if name in inherited} | dict(tier.options or {})
