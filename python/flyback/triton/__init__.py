"""Build a Triton kernel ahead of time, into a bundle that ``flyback.load`` and the C API run without Triton.

A `Declaration` says how the kernel is called, and `export` builds it. Importing this needs neither Triton nor PyTorch.
"""

from flyback.triton._declaration import Declaration, Descriptor, Float, Tensor, Variant
from flyback.triton._export import export
from flyback.triton._expressions import Integer, cdiv, max, min, multiprocessors, symbols

__all__ = [
    "Declaration",
    "Descriptor",
    "Float",
    "Integer",
    "Tensor",
    "Variant",
    "cdiv",
    "export",
    "max",
    "min",
    "multiprocessors",
    "symbols",
]
