"""The switch between the quick counts of `make test` and the long ones of `make soak`."""

import os

LONG = os.environ.get("SOAK", "") not in ("", "0")


def count(quick, long):
    return long if LONG else quick
