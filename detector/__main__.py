"""`python -m detector` is the `rcnn` command."""

import sys

from detector.cli import main

if __name__ == "__main__":
    sys.exit(main())
