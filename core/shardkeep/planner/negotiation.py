"""The protocol by which the ranks agree on one plan, and the cache of plans between saves.

In each round every rank sends `proposal()`, rank 0 answers with `decide()`, and every rank passes that answer
to `accept()`. A proposal identifies the rank's catalog by a digest. Rank 0 asks one rank per distinct digest
to send the catalog itself. When nothing has changed since the last save, one round is enough.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cache

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from shardkeep.planner import replicas
from shardkeep.planner.balance import balance
from shardkeep.planner.catalog import Catalog
from shardkeep.planner.merge import Plan, Purpose, mark_own, merge
from shardkeep.planner.replicas import Fingerprints

_CACHED_PLANS = 4


class _Proposal(Struct, array_like=True, gc=False):
    structure: bytes
    """The digest of the rank's catalog."""
    basis: bytes
    """Identifies the plan and the slots for which `digests` were computed. Empty if the rank has no plan."""
    digests: bytes | None
    catalog: bytes | None


class _Decision(Struct, omit_defaults=True):
    senders: tuple[int, ...] = ()
    """The ranks that must send their catalog in the next round."""
    plan_id: bytes = b""
    plan: Plan | None = None
    singles: tuple[int, ...] = ()
    """The entries that get a digest each in the next round. If `final`, the entries whose copies differ."""
    final: bool = False


_decode_proposal = msgspec.msgpack.Decoder(_Proposal).decode
_encode = msgspec.msgpack.encode


@dataclass
class _Agreed:
    plan_id: bytes
    plan: Plan
    singles: tuple[int, ...] = ()

    @property
    def basis(self) -> bytes:
        return xxhash.xxh3_128_digest(self.plan_id + _encode(self.singles))

    @property
    def catalog(self) -> Catalog:
        return mark_own(self.plan.catalog, self.singles) if self.singles else self.plan.catalog

    @property
    def slots(self) -> list[replicas.Slot]:
        return replicas.slots(self.plan, frozenset(self.singles))


@dataclass
class PlanCache:
    """One rank's recent plans, by the digest of its own catalog."""

    plans: OrderedDict[bytes, _Agreed] = field(default_factory=OrderedDict)

    def remember(self, structure: bytes, agreed: _Agreed) -> None:
        self.plans[structure] = agreed
        self.plans.move_to_end(structure)
        while len(self.plans) > _CACHED_PLANS:
            self.plans.popitem(last=False)


class Negotiation:
    """One rank's side of the protocol. If `fingerprint` is None, copies of entries are not compared."""

    def __init__(
        self,
        catalog: Catalog,
        rank: int,
        plans: PlanCache,
        purpose: Purpose,
        fingerprint: Fingerprints | None,
    ) -> None:
        self._catalog = catalog
        self._rank = rank
        self._cache = plans
        self._purpose = purpose
        self._fingerprint = fingerprint
        self._encoded = _encode(catalog)
        self._structure = xxhash.xxh3_128_digest(self._encoded + purpose.encode())
        self._agreed = plans.plans.get(self._structure)
        self._sends_catalog = False

    @property
    def expected(self) -> Catalog | None:
        """The catalog that this rank's state led to last time."""
        return self._agreed.catalog if self._agreed else None

    def confirms(self, reply: bytes) -> bool:
        """On rank 0: whether a result of `decide` ends the negotiation with every rank's `expected`."""
        return bool(self._agreed and reply == _encode(_Decision(singles=self._agreed.singles, final=True)))

    def proposal(self) -> bytes:
        agreed = self._agreed
        digests = None
        if self._fingerprint:
            digests = (
                replicas.digests(agreed.plan, agreed.slots, self._rank, self._fingerprint) if agreed else b""
            )
        catalog = self._encoded if self._sends_catalog else None
        return _encode(_Proposal(self._structure, agreed.basis if agreed else b"", digests, catalog))

    def decide(self, messages: list[bytes]) -> bytes:
        """On rank 0, answer the proposals: ask for catalogs, send the plan, ask for digests, or finish."""
        proposals = [*map(cache(_decode_proposal), messages)]
        plan_id = xxhash.xxh3_128_digest(b"".join(proposal.structure for proposal in proposals))
        agreed = self._agreed
        if agreed is None or agreed.plan_id != plan_id:
            variants: dict[bytes, list[int]] = {}
            for rank, proposal in enumerate(proposals):
                variants.setdefault(proposal.structure, []).append(rank)
            senders = tuple(members[0] for members in variants.values() if members[0] != 0)
            if any(proposals[rank].catalog is None for rank in senders):
                return _encode(_Decision(senders))
            catalogs = [(self._catalog_of(proposals[members[0]]), members) for members in variants.values()]
            plan = merge(catalogs, len(proposals), self._purpose)
            agreed = _Agreed(plan_id, replace(plan, catalog=balance(plan.catalog)))
        needed = agreed.plan.compare or replicas.buffers_to_compare(agreed.plan, ())
        comparing = bool(needed) and all(p.digests is not None for p in proposals)
        basis = agreed.basis
        if any(proposal.basis != basis for proposal in proposals):
            singles = agreed.singles if comparing else ()
            return _encode(_Decision((), plan_id, agreed.plan, singles, final=not comparing))
        if not comparing:
            return _encode(_Decision(final=True))
        found = replicas.differing(
            agreed.plan, agreed.slots, [(p.structure, p.digests or b"") for p in proposals]
        )
        suspects = tuple(sorted(index for slot in found for index in slot))
        buffers = replicas.buffers_to_compare(agreed.plan, suspects)
        unsettled = suspects if len(suspects) > len(found) else set(buffers).difference(agreed.singles)
        if unsettled:
            # Keep the earlier singles too. An entry put back into a shared slot could be suspected again, and
            # the rounds would never end.
            return _encode(_Decision(singles=tuple(sorted({*agreed.singles, *unsettled}))))
        drifted = set(agreed.plan.buffers).difference(buffers)
        return _encode(_Decision(singles=tuple(i for i in suspects if i not in drifted), final=True))

    def accept(self, reply: bytes) -> Catalog | None:
        """Apply rank 0's answer. Return the agreed catalog, or None if another round is needed."""
        decision = msgspec.msgpack.decode(reply, type=_Decision)
        self._sends_catalog = self._rank in decision.senders
        if decision.senders:
            return None
        agreed = self._agreed if decision.plan is None else _Agreed(decision.plan_id, decision.plan)
        assert agreed is not None
        self._agreed = _Agreed(agreed.plan_id, agreed.plan, decision.singles)
        self._cache.remember(self._structure, self._agreed)
        return self._agreed.catalog if decision.final else None

    def _catalog_of(self, proposal: _Proposal) -> Catalog:
        if proposal.catalog is None:
            return self._catalog
        return msgspec.msgpack.decode(proposal.catalog, type=Catalog)
