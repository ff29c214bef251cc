"""The board and GPU that `bundle`, `upload` and `board --remote` aim at unless told otherwise."""

import re

DEFAULT_LEADERBOARD = "amd-moe-mxfp4"
DEFAULT_GPU = "MI355X"


def is_same_gpu(gpu: str, device: str) -> bool:
    """Whether KernelBot's name (`MI300`, `B200_Nebius`) means the device that torch calls `device`."""
    model = re.escape(gpu.partition("_")[0])
    return re.search(rf"\b{model}X?\b", device, re.IGNORECASE) is not None
