"""The MoE in eager torch, as the specification, and the check of a result against it."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from mxmoe.formats import BLOCK, CONTEST, Rounding, dequantize, round_trip
from task import generate_input, input_t, output_t

__all__ = ["check_implementation", "compare", "generate_input", "intermediates", "ref_kernel"]

TOLERANCE = 0.05  # the contest's rule: absolute and relative, on every element
ROW_TOLERANCE = 1e-2  # our rule: relative L2 error of every row
NEAR_TIE = 2.0**-18  # a block may round either way if this relative change of h alters it


@dataclass(frozen=True)
class Intermediates:
    """Each stage of the layer. Rows are the n slots that name an expert, sorted by expert."""

    tokens: Tensor  # [n]
    experts: Tensor  # [n]
    weights: Tensor  # [n, 1]
    x_rounded: Tensor  # [M, d_hidden]
    gate: Tensor  # [n, d_expert]
    up: Tensor
    h: Tensor  # before any rounding
    h_rounded: Tensor
    out: Tensor  # [M, d_hidden], before it is rounded to bf16


def intermediates(
    data: input_t, rounding: Rounding | str | None = CONTEST, dtype: torch.dtype = torch.float32
) -> Intermediates:
    """The layer, with the first product and h in `dtype`. `rounding=None` leaves the activations in bf16."""
    x, gate_up, down, gate_up_scale, down_scale, *_, topk_weights, topk_ids, config = data
    hidden, width, width_pad = config["d_hidden"], config["d_expert"], config["d_expert_pad"]
    gate_up_scale, down_scale = (s.view(len(down), -1, s.shape[-1]) for s in (gate_up_scale, down_scale))

    experts, slots = topk_ids.flatten().long().sort(stable=True)
    bounds = torch.searchsorted(experts, torch.arange(len(down) + 1, device=x.device)).tolist()
    experts, slots = experts[bounds[0] : bounds[-1]], slots[bounds[0] : bounds[-1]]
    active = [(e, slice(a - bounds[0], b - bounds[0])) for e, (a, b) in enumerate(pairwise(bounds)) if a < b]
    tokens, weights = slots // topk_ids.shape[1], topk_weights.flatten()[slots, None]

    x = _rounded(x, rounding).to(dtype)
    both = x.new_empty(len(slots), 2 * width_pad)
    for e, rows in active:
        both[rows] = _product(x[tokens[rows]], gate_up[e], gate_up_scale[e])
    gate, up = both[:, :width], both[:, width_pad : width_pad + width]
    h = gate * torch.sigmoid(gate) * up
    h_rounded = _rounded(h.bfloat16(), rounding)
    out = h_rounded.new_zeros(x.shape)
    for e, rows in active:
        y = _product(h_rounded[rows], down[e, :hidden], down_scale[e, :hidden])
        out.index_add_(0, tokens[rows], y * weights[rows])
    return Intermediates(tokens, experts, weights, x, gate, up, h, h_rounded, out)


def _product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """`x` times the transposed matrix without its padding. A CPU dequantises it in pieces that stay in the cache."""
    rows = max(1, (1 << 20) // x.shape[1]) if x.is_cpu else len(codes)
    pieces = zip(codes.split(rows), scales.split(rows), strict=True)
    return torch.cat([x @ dequantize(*piece)[:, : x.shape[1]].to(x.dtype).T for piece in pieces], 1)


def _rounded(x: Tensor, rounding: Rounding | str | None) -> Tensor:
    return x.float() if rounding is None else round_trip(x, rounding)


def ref_kernel(data: input_t, rounding: Rounding | str | None = CONTEST) -> output_t:
    return intermediates(data, rounding).out.bfloat16()


custom_kernel = ref_kernel  # so that this file runs as a submission: the eager baseline


@dataclass(frozen=True)
class Comparison:
    contest_ok: bool  # every element is within the contest's tolerance
    rows_ok: bool  # every row is within ROW_TOLERANCE
    row_error: float  # the largest relative L2 error of a row
    message: str  # where and by how much a result is wrong; empty on a pass

    @property
    def ok(self) -> bool:
        return self.contest_ok and self.rows_ok


def compare(
    data: input_t,
    output: Tensor,
    rounding: Rounding | str | None = CONTEST,
    scaled_tolerance: bool = False,
    layer: Intermediates | None = None,
) -> Comparison:
    """Judge `output` by both rules. Off the contest's inputs, `scaled_tolerance` grows rule 1 with a row's RMS.

    To judge many outputs for one input, pass `intermediates(data, rounding, torch.float64)` as `layer`.
    """
    wanted, actual = (
        f"{t.dtype} {tuple(t.shape)} on {t.device}" if isinstance(t, Tensor) else type(t).__name__
        for t in (data[0], output)
    )
    if actual != wanted:
        return Comparison(False, False, float("inf"), f"the output must be {wanted}, got {actual}")
    got = output.double()
    expected = _nearest_expected(data, layer or intermediates(data, rounding, torch.float64), got, rounding)
    both_nan = expected.isnan().any(1, keepdim=True) & got.isnan().any(1, keepdim=True)
    got, expected = got.masked_fill(both_nan, 0), expected.masked_fill(both_nan, 0)

    error = (got - expected).abs().nan_to_num(float("inf"))
    size = expected.nan_to_num().norm(dim=1)
    rms = (size / got.shape[1] ** 0.5).clamp(min=1)[:, None] if scaled_tolerance else 1
    excess = error - TOLERANCE * (rms + expected.nan_to_num().abs())
    row_errors = (error.norm(dim=1) / size).nan_to_num(0, float("inf"))  # 0/0: a zero row that is zero
    bad_elements, bad_rows = int((excess > 0).sum()), int((row_errors > ROW_TOLERANCE).sum())
    faults = []
    if bad_elements:
        row, column = divmod(int(excess.argmax()), got.shape[1])
        faults.append(
            f"{bad_elements} of {got.numel()} elements miss the contest's tolerance; the worst is [{row}, {column}]: "
            f"got {got[row, column]:.6g}, expected {expected[row, column]:.6g}"
        )
    if bad_rows:
        faults.append(
            f"{bad_rows} of {len(got)} rows have a relative error above {ROW_TOLERANCE:g}; "
            f"the worst is row {int(row_errors.argmax())}, at {row_errors.max():.3g}"
        )
    return Comparison(not bad_elements, not bad_rows, max(row_errors.tolist(), default=0.0), ". ".join(faults))


def _nearest_expected(data: input_t, layer: Intermediates, got: Tensor, rounding: Rounding | str | None) -> Tensor:
    """The result with float64 h, each near-tie falling the way that brings its row nearer to `got`."""
    expected = layer.out.to(torch.float64, copy=True)
    codes = data[2].view(torch.uint8).unflatten(2, (-1, BLOCK // 2))[:, : got.shape[1]]
    scales = data[4].view(torch.uint8).view(len(codes), -1, codes.shape[2], 1)[:, : got.shape[1]]
    for factor in (1 - NEAR_TIE, 1 + NEAR_TIE) if rounding else ():
        other = _rounded((layer.h * factor).bfloat16(), rounding)
        difference = (other - layer.h_rounded).nan_to_num().unflatten(1, (-1, BLOCK))
        ties = difference.any(2).nonzero()
        # What different blocks add to a row is nearly orthogonal, so they can be decided one after the other.
        for turn in _turns(layer.tokens[ties[:, 0]].tolist()):
            for slots, blocks in (piece.T for piece in ties[turn].split(64)):
                experts, rows = layer.experts[slots], layer.tokens[slots]
                columns = dequantize(codes[experts, :, blocks], scales[experts, :, blocks])
                change = (columns @ difference[slots, blocks, :, None]).squeeze(2) * layer.weights[slots]
                miss = got[rows] - expected[rows]
                expected[rows] += torch.where(((miss - change).norm(dim=1) < miss.norm(dim=1))[:, None], change, 0)
    return expected.bfloat16().double()


def _turns(tokens: list[int]) -> list[list[int]]:
    """Indices into `tokens`, in groups that hold no token twice."""
    seen: dict[int, int] = defaultdict(int)
    turns: dict[int, list[int]] = defaultdict(list)
    for index, token in enumerate(tokens):
        turns[seen[token]].append(index)
        seen[token] += 1
    return list(turns.values())


def check_implementation(data: input_t, output: output_t) -> tuple[bool, str]:
    result = compare(data, output)
    return result.ok, result.message
