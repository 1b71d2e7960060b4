"""Background saves: `saver` takes the snapshot, and a thread or a worker process writes it."""
