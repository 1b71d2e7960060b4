"""The body of each public call. `save` and `commit` are a save, and `load` is a load."""
