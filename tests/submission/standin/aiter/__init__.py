"""A stand-in for AMD's aiter, on any device. See fused_moe.py."""

from enum import Enum

ActivationType = Enum("ActivationType", "Silu Gelu")
QuantType = Enum("QuantType", "No per_Token per_1x32")
