"""Process-level helpers: fork safety, Ctrl-C, exit hooks, garbage collector pauses and temporary files."""
