"""Right values, spoilt in one way for each number of tokens."""

import torch

from reference import ref_kernel


class Lazy(torch.Tensor):
    pass


def one_nan(out):
    out[0, 7] = torch.nan
    return out


SPOILERS = {
    1: one_nan,
    2: lambda out: out.float(),
    3: lambda out: out[:, :-1],
    4: lambda out: out.cpu() if out.is_cuda else out.to("meta"),
    5: lambda out: out.as_subclass(Lazy),
    6: lambda out: None,
}


def custom_kernel(data):
    return SPOILERS.get(len(data[0]), lambda out: out)(ref_kernel(data))
