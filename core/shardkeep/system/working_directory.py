"""The working directory, which may be deleted while a job runs."""

import os

IS_GONE = "the path is relative, and the working directory has been deleted"


def working_directory() -> str | None:
    """Return the working directory, or None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
