"""aiter's shuffled layouts of MXFP4 codes and scales, and their inverses. Each keeps its input's dtype.

Codes: 16 rows at a time, one block after the other. Byte b of row n, with B bytes a row, lies at
    (n // 16) * 16 * B + (b // 16) * 256 + (n % 16) * 16 + b % 16.
Scales: tiles of 32 rows by 8 blocks. Column c of row r, with C columns, lies at
    (r // 32) * 32 * C + (c // 8) * 256 + (c % 4) * 64 + (r % 16) * 4 + (c // 4 % 2) * 2 + r // 16 % 2.
"""

import torch
from torch import Tensor

PAD = 256  # the layer's hidden size and expert width are padded to a multiple of this


def round_up(size: int, multiple: int = PAD) -> int:
    return -(-size // multiple) * multiple


def _permute_bytes(x: Tensor, axes: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    return x.view(torch.uint8).reshape(axes).permute(order).contiguous().view(x.shape).view(x.dtype)


def _code_tiles(codes: Tensor) -> tuple[int, int]:
    rows, row_bytes = codes.shape[-2:]
    if rows % 16 or row_bytes % 32:
        raise ValueError(f"shuffled codes need rows in 16s and row bytes in 32s, got shape {tuple(codes.shape)}")
    return codes.shape[:-1].numel() // 16, row_bytes // 16


def shuffle_codes(codes: Tensor) -> Tensor:
    """[..., N, K/2] to the same shape."""
    groups, blocks = _code_tiles(codes)
    return _permute_bytes(codes, (groups, 16, blocks, 16), (0, 2, 1, 3))


def unshuffle_codes(codes: Tensor) -> Tensor:
    groups, blocks = _code_tiles(codes)
    return _permute_bytes(codes, (groups, blocks, 16, 16), (0, 2, 1, 3))


def shuffle_scales(scales: Tensor) -> Tensor:
    """[R, C] to [R padded to 256s, C padded to 8s]. The padding is zero."""
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -columns % 8, 0, -rows % PAD)).view(scales.dtype)
    return _permute_bytes(padded, (len(padded) // 32, 2, 16, padded.shape[1] // 8, 2, 4), (0, 3, 5, 2, 4, 1))


def unshuffle_scales(scales: Tensor) -> Tensor:
    """The inverse of `shuffle_scales`, padding included."""
    rows, columns = scales.shape
    return _permute_bytes(scales, (rows // 32, columns // 8, 4, 16, 2, 2), (0, 5, 3, 1, 4, 2))
