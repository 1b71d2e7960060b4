"""Converts a live training state (modules, optimizers, tensors, Python values) to flat entries and back.

`tree` walks the state. For a save, `capture` flattens that tree and `write_items` picks what this rank
writes. For a load, `saved` indexes the checkpoint and `binding` matches the tree to it. The
`optimizer_*` modules save and restore optimizer state by parameter name. `values` encodes Python values,
and `objects` first turns dataclasses and the like into dicts. The `subclass*` modules handle tensor
subclasses that are saved in parts, and `per_rank` decides whose per-rank state a rank loads.
"""
