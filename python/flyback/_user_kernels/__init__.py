"""Users' Triton kernels in graphs. Nothing here imports Triton until a graph has one."""
