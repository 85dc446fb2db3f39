"""Lets `python bench/bundles` run, with the rest of bench/ importable."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bundles.cli import main

sys.exit(main())
