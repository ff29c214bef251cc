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


def _transpose_blocks(codes: Tensor, axes: tuple[int, int, int]) -> Tensor:
    """Moves each 16-byte block as one element, which is over twice as fast as moving its bytes."""
    flat = codes.view(torch.uint8).flatten().contiguous()
    blocks = (flat.clone() if flat.data_ptr() % 16 or flat.storage_offset() % 16 else flat).view(torch.complex128)
    return blocks.view(axes).mT.flatten().view(torch.uint8).view(codes.shape).view(codes.dtype)


def _code_tiles(codes: Tensor) -> tuple[int, int]:
    rows, row_bytes = codes.shape[-2:]
    if rows % 16 or row_bytes % 32:
        raise ValueError(f"shuffled codes need rows in 16s and row bytes in 32s, got shape {tuple(codes.shape)}")
    return codes.shape[:-1].numel() // 16, row_bytes // 16


def shuffle_codes(codes: Tensor) -> Tensor:
    """[..., N, K/2] to the same shape."""
    groups, blocks = _code_tiles(codes)
    return _transpose_blocks(codes, (groups, 16, blocks))


def unshuffle_codes(codes: Tensor) -> Tensor:
    groups, blocks = _code_tiles(codes)
    return _transpose_blocks(codes, (groups, blocks, 16))


def _scale_quarters(plain: Tensor, shuffled: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Matching views of both layouts. One copy of the whole would move 2 bytes a loop, and take 3 times as long."""
    tiles = len(plain) // 32, plain.shape[1] // 8
    plain = plain.view(tiles[0], 2, 16, tiles[1], 2, 4).permute(0, 3, 5, 2, 4, 1)
    shuffled = shuffled.view(plain.shape)
    return [(plain[..., column, row], shuffled[..., column, row]) for column in range(2) for row in range(2)]


def shuffle_scales(scales: Tensor) -> Tensor:
    """[R, C] to [R padded to 256s, C padded to 8s]. The padding is zero."""
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -columns % 8, 0, -rows % PAD)).contiguous()
    shuffled = torch.empty_like(padded)
    for plain, mixed in _scale_quarters(padded, shuffled):
        mixed.copy_(plain)
    return shuffled.view(scales.dtype)


def unshuffle_scales(scales: Tensor) -> Tensor:
    """The inverse of `shuffle_scales`, padding included."""
    shuffled = scales.view(torch.uint8).contiguous()
    result = torch.empty_like(shuffled)
    for plain, mixed in _scale_quarters(result, shuffled):
        plain.copy_(mixed)
    return result.view(scales.dtype)
