"""Triton code that the GPU backends share."""
