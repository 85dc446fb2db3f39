"""The benchmark of exported bundles, beside AOTInductor."""
