"""Test vectors: those that aiter's own functions produced on a CPU, with bf16 as uint16 bits, and random near-ties."""

from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent / "golden"

# file, suffix of its arrays, the rule that made them
QUANTISERS = [
    ("weight_quant", "", "contest-weights"),
    ("weight_quant", "_head", "aiter"),
    ("act_quant", "", "contest"),
    ("act_quant", "_torch", "contest-weights"),
    ("act_quant", "_head", "aiter"),
]


def load(name):
    def tensor(array):
        if array.dtype.kind == "U":
            return array
        return torch.from_numpy(array).view(torch.bfloat16) if array.dtype == np.uint16 else torch.from_numpy(array)

    with np.load(FOLDER / f"{name}.npz") as arrays:
        return {key: tensor(array) for key, array in arrays.items()}


def quantiser_blocks(name, suffix):
    """Inputs [n, 32], codes [n, 16] and scales [n], without the far ends of the range, where aiter's rules bend."""
    golden = load(name)
    ordinary = torch.from_numpy(~np.char.startswith(golden["edge_label"].flatten(), "extreme_"))

    def blocks(key, *shape):
        return torch.cat([golden[f"edge_{key}"].reshape(shape)[ordinary], golden[f"rand_{key}"].reshape(shape)])

    return blocks("x", -1, 32), blocks(f"q{suffix}", -1, 16), blocks(f"scale{suffix}", -1)


def blocks_beside_ties(binades):
    """fp32 [4096, 32] of either sign, on ties between codes and one bit off them, scaled by up to 2^±binades."""
    rng = torch.Generator().manual_seed(0)
    quarters = torch.randint(1, 32, (4096, 32), generator=rng) / 4
    x = (quarters.view(torch.int32) + torch.randint(-1, 2, quarters.shape, generator=rng).int()).view(torch.float32)
    signs = torch.randn(x.shape, generator=rng).sign()
    return x * signs * 2.0 ** torch.randint(-binades, binades, (len(x), 1), generator=rng)


def blocks_of_any_size():
    any_bits = torch.randint(-(2**31), 2**31, (512, 32), generator=torch.Generator().manual_seed(0)).int()
    x = torch.cat([blocks_beside_ties(149), blocks_beside_ties(12), any_bits.view(torch.float32)])
    x[0], x[1], x[2:5, 7] = 0, -0.0, torch.tensor([torch.nan, torch.inf, -torch.inf])
    return x
