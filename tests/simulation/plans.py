"""What a history will do, drawn from its seed before it runs."""

from dataclasses import dataclass, field

TIMEOUT = 2.0
"""Of every call, in virtual seconds."""
STALE_AFTER = (1, 86400)
"""For the prune command. With the first, it takes the save of a frozen job for an abandoned one."""
PADDING = 32 << 10
"""Bytes that each rank adds to its state on a small disk, so that bookkeeping hardly counts."""

_POINTS = {"commit": 3, "delete": 4, "put": 4, "request": 50, "kv": 40}
"""Where a fault can strike, and about how often a job comes by there."""
_STOPS = ("crash rank", "crash job", "freeze rank", "freeze job", "replace rank", "replace job")
"""A frozen process wakes after a while. A replaced one is frozen until the next job has begun."""
_FAILURES = ("failed call", "lost reply", "late effect")


@dataclass
class Trigger:
    kind: str
    point: str
    countdown: int


@dataclass
class JobPlan:
    actions: list[str]
    triggers: list[Trigger]
    lock_step: bool
    retries: bool
    late: tuple[int, int, float] | None
    """The rank, the action that it is late for, and by how many seconds."""
    keeps_kv: bool
    """Whether it gets the key-value store of the job before, if that one is dead."""
    misspells_metric: bool
    after_bit_flip: bool
    compresses: bool = False
    """Whether its Checkpointer names the zstd layer. No reader does."""


@dataclass
class Plan:
    workload: str
    """Saves to one URI, "overwrite" or with collective=False "parts", or a Checkpointer's "steps"."""
    ranks: int
    rules: dict = field(default_factory=dict)
    durable_every: int = 0
    """0 without a durable tier."""
    small_disk: bool = False
    listing_lag: float = 0.0
    lists_own_writes: bool = True
    copies_pins: bool = False
    incremental: bool = False
    ranks_per_node: int = 0
    """If it is not 0, the ranks build a tree, with two branches at each level."""
    sidecars: tuple[str, ...] = ()
    """What processes beside the jobs may do with `sk.Run`."""
    jobs: list[JobPlan] = field(default_factory=list)


def draw_plan(random):
    workload = random.choices(("overwrite", "parts", "steps"), (20, 12, 68))[0]
    weights = {"overwrite": (2, 6, 2), "parts": (0, 7, 3), "steps": (62, 32, 6)}[workload]
    plan = Plan(workload, random.choices((1, 2, 3), weights)[0])
    if plan.ranks > 1 and workload != "parts" and random.random() < 0.3:
        plan.ranks, plan.ranks_per_node = random.choice(((2, 2), (3, 1), (4, 1), (4, 2)))
    if random.random() < (0.4 if workload == "parts" else 0.1):
        plan.listing_lag = random.choice((0.02, 0.5))
        plan.lists_own_writes = random.random() < 0.5
    if workload == "steps":
        plan.rules = {"keep_last": random.choice((1, 1, 2))}
        plan.small_disk = random.random() < 0.12
        plan.incremental = random.random() < 0.2
        if not plan.small_disk:
            if random.random() < (0.12 if plan.ranks == 1 else 0.3):
                plan.durable_every = random.choice((1, 2))
            plan.copies_pins = random.random() < 0.3
            if random.random() < 0.15:
                plan.rules |= {"keep_best": 1, "metric": "loss"}
            if random.random() < 0.25:
                plan.sidecars = tuple(random.sample(("pin", "hold", "follow", "copy", "drop"), 2))
                if "metric" in plan.rules:
                    plan.sidecars = ("evaluate",)
    count = random.choices((1, 2, 3), (30, 58, 12))[0]
    plan.jobs = [_draw_job(random, plan, number, number == count - 1) for number in range(count)]
    return plan


def _draw_job(random, plan, number, last):
    actions = _draw_actions(random, plan, number)
    triggers = []
    if not last and random.random() < 0.75:
        triggers.append(draw_trigger(random, random.choices(_STOPS, (2, 2, 0, 0, 2, 4))[0], len(actions)))
    while random.random() < 0.35:
        kind = random.choices((*_STOPS[:4], *_FAILURES), (1, 1, 4, 2, 3, 3, 3))[0]
        triggers.append(draw_trigger(random, kind, len(actions)))
    for kind, chance in (("check", 0.2), ("prune", 0.12 if plan.workload == "steps" else 0)):
        if random.random() < chance:
            triggers.append(draw_trigger(random, kind, len(actions)))
    for _ in range(random.choice((1, 2, 3)) if plan.sidecars else 0):
        triggers.append(draw_trigger(random, "sidecar", len(actions)))
    late = None
    if plan.ranks > 1 and random.random() < 0.3:
        late = random.randrange(plan.ranks), random.randrange(len(actions)), TIMEOUT * random.uniform(0.9, 3)
    return JobPlan(
        actions,
        triggers,
        lock_step=random.random() < 0.5,
        retries=random.random() < 0.5,
        late=late,
        keeps_kv=random.random() < 0.6,
        misspells_metric="metric" in plan.rules and random.random() < 0.3,
        after_bit_flip=plan.workload == "steps" and not plan.small_disk and random.random() < 0.2,
        compresses=plan.workload == "steps" and not plan.small_disk and random.random() < 0.08,
    )


def _draw_actions(random, plan, number):
    length = random.choices((1, 2, 3, 4), (35, 35, 20, 10) if number else (15, 40, 30, 15))[0]
    if plan.workload != "steps":
        return [plan.workload] * length
    weights = {"save": 10, "wait": 1, "rollback": 2, "restore": 0.5}
    if not plan.small_disk:
        weights |= {"pin": 2, "plain save": 1, "convert": 1, "delete": 0.5}
    actions = ["restore"]
    if plan.incremental and not number:
        # Objects are reused from the third save on.
        actions += ["save", "save"]
    if number and (draw := random.random()) < 0.4:
        actions = ["restore", "save again"] if draw < 0.25 else ["rollback", "save"]
        length -= 1
    for _ in range(length):
        [action] = random.choices([*weights], [*weights.values()]) if len(actions) > 1 or number else ["save"]
        actions.append("pin" if action == "save" and "pin" in weights and random.random() < 0.1 else action)
        if action == "rollback":
            actions.append(random.choice(("save", "save", "save again")))
    return actions


def draw_trigger(random, kind, actions):
    [point] = random.choices([*_POINTS], (4, 3, 2, 2, 0 if kind in _FAILURES else 1))
    return Trigger(kind, point, random.randrange(max(1, _POINTS[point] * min(actions, 4) // 4)))
