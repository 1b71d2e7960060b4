"""`python -m simulation`: run many histories, or replay one."""

import argparse
import sys
import time

from simulation.runner import replay, run, run_in_processes


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description="Run seeded histories.")
    parser.add_argument("--seed", type=int, help="replay this history, and print all its events")
    parser.add_argument("--short", action="store_true", help="with --seed, leave out the details")
    parser.add_argument("--histories", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them in")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        history = replay(arguments.seed)
        print(history.describe(verbose=not arguments.short))
        return bool(history.violation)
    start = time.monotonic()
    seeds = range(arguments.first, arguments.first + arguments.histories)
    summary = run(seeds) if arguments.jobs == 1 else run_in_processes(seeds, arguments.jobs)
    print(f"{summary.describe()}\n{time.monotonic() - start:.1f} s")
    return bool(summary.seeds)


if __name__ == "__main__":
    sys.exit(main())
