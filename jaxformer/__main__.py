"""`python -m jaxformer` is the same program as `jaxformer`."""

import sys

from jaxformer.cli import main

if __name__ == "__main__":
    sys.exit(main())
