"""`python -m shardkeep`."""

import sys

from shardkeep.cli import main

if __name__ == "__main__":
    sys.exit(main())
