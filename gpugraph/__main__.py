import sys

from gpugraph.cli import main

sys.exit(main())
