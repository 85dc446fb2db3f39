"""Finds the libraries that NVIDIA's wheels install beside PyTorch, without loading any."""

import sys
from pathlib import Path


def library_folders() -> list[Path]:
    """CUDA 13's wheels share one folder, which comes first; older ones have a folder each."""
    folders: list[Path] = []
    for entry in filter(None, sys.path):  # The empty entry is the working folder, which is no place to trust.
        folders += sorted(Path(entry, "nvidia").glob("*/lib"), key=lambda lib: (lib.parent.name != "cu13", lib))
    return [folder.absolute() for folder in folders]
