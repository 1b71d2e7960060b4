"""Saves that go on behind training: their order, their snapshots, and what writes them."""
