"""Prints the seconds that a new process takes for its first result, with CUDA already started."""

import importlib
import sys
import time

import torch

side, *bundle = sys.argv[1:]
x, y, out = torch.randn(3, 4096, device="cuda", dtype=torch.bfloat16)
expected = x + y
# Neither side is charged for importing its library, which would cost Triton far more.
library = importlib.import_module("flyback" if side == "flyback" else "kernels")
torch.cuda.synchronize()
start = time.perf_counter()
if side == "flyback":
    library.load(*bundle)(x, y, out)
else:
    library.add[(4096 // library.BLOCK,)](x, y, out, 4096, library.BLOCK)
torch.cuda.synchronize()
print(time.perf_counter() - start)
sys.exit(not torch.equal(out, expected))
