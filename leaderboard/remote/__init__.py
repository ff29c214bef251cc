"""Talking to a KernelBot server. Written from its source, and tested against a local imitation only."""
