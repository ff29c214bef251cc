"""The CPU backend: a fused kernel in Numba that computes straight from packed MXFP4."""
