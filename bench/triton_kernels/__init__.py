"""The benchmark of ahead-of-time Triton kernels and the bmm override, beside Triton's JIT and ATen."""
