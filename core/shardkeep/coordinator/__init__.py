"""Every collective. Ranks are always numbered within the group, and nothing is pickled."""
