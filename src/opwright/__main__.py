"""`python -m opwright` is the `opwright` command."""

import sys

from opwright.cli import main

if __name__ == "__main__":
    sys.exit(main())
