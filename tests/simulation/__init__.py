"""A seeded, deterministic simulation of jobs that save, restore and prune while faults happen.

`python -m simulation --help`, with `tests` on the path, says how to run and replay histories.
"""
