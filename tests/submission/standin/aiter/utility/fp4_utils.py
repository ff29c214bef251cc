import os

import torch

from mxmoe.formats import CONTEST, Rounding, quantize


def dynamic_mxfp4_quant(x, scaling_mode="even", shuffle=False):
    """The pinned commit rounds ties away from zero and pads the scales' rows. The later one does neither."""
    assert scaling_mode == "even" and not shuffle
    is_pinned = os.environ.get("STANDIN_COMMIT", "pinned") == "pinned"
    codes, scales = quantize(x, Rounding("stand-in", CONTEST.bump_from, ties_away=is_pinned))
    if is_pinned:
        scales = torch.nn.functional.pad(scales, (0, 0, 0, -len(x) % 256), value=255)
    return codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
