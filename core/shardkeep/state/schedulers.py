"""Reorders a learning-rate scheduler's per-group lists when its optimizer's parameter groups have moved."""

from dataclasses import dataclass
from typing import Any

_BY_GROUP = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "base_momentums", "max_momentums", "lr_lambdas")


@dataclass(frozen=True)
class Regrouping:
    """How an optimizer's groups have moved since it was saved."""

    sources: list[int | None]
    """For each live group, the index of the saved group, or None if the group is new."""
    saved_count: int

    def apply(self, saved: Any, live: Any) -> Any:
        """Return a scheduler's saved state, with its per-group lists in the order of the live groups."""
        if not isinstance(saved, dict) or not isinstance(live, dict):
            return saved
        moved = {}
        for field in _BY_GROUP:
            then, now = saved.get(field, ()), live.get(field, ())
            if _has_length(then, self.saved_count) and _has_length(now, len(self.sources)):
                moved[field] = [now[i] if at is None else then[at] for i, at in enumerate(self.sources)]
        # SequentialLR and ChainedScheduler nest the states of other schedulers.
        then, now = saved.get("_schedulers"), live.get("_schedulers", ())
        if isinstance(then, list) and _has_length(now, len(then)):
            moved["_schedulers"] = list(map(self.apply, then, now))
        return saved | moved


def _has_length(items: object, length: int) -> bool:
    return isinstance(items, list) and len(items) == length
