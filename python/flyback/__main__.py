import sys

from flyback._cli import main

sys.exit(main())
