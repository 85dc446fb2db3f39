"""Writes kernels out as files that run and time themselves."""
