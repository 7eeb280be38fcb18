"""`python -m symdescent`."""

import sys

from symdescent.cli import main

if __name__ == "__main__":
    sys.exit(main())
