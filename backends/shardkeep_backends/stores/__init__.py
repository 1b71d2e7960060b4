"""Stores, which hold bytes: the part of a URI just before `://`."""
