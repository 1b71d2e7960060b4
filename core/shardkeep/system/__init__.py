"""The process and its operating system: forks, signals, exit, the garbage collector and temporary files."""
