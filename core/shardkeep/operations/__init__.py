"""Each public call from start to end, in terms of the other packages."""
