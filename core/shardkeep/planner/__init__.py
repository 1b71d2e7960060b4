"""Describes checkpoints, and decides which rank writes or reads which part. No I/O, collectives or torch.

A `Catalog` lists the entries (tensors and values) of a state. A layout says which ranks hold which boxes
(rectangular regions) of a tensor. `merge` joins the ranks' catalogs, `replicas` finds copies that differ,
`balance` spreads the writing, and `negotiation` is the protocol that runs those three across the ranks.
"""
