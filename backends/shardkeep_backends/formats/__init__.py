"""Formats, which lay a state out as objects in a store."""
