"""The backend in plain Triton, for every GPU that Triton serves."""
