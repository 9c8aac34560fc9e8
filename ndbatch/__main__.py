"""`python -m ndbatch`."""

import sys

from ndbatch.cli import main

if __name__ == "__main__":
    sys.exit(main())
