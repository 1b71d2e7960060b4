"""Layers, which sit between a format and a store and may involve other ranks."""
