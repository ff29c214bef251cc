"""The Hopper backend's settings, and its kernels compiled for the H100 with no GPU."""

import re
import subprocess
from itertools import product

import pytest
import torch
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget

from mxmoe.experts import Experts, SwiGLU
from mxmoe.formats import CONTEST
from mxmoe.gpu.features import Features
from mxmoe.gpu.pieces import PIECE_BYTES, piece_tokens
from mxmoe.hopper import backend
from mxmoe.hopper.kernel import LOADER_REGISTERS
from mxmoe.hopper.tiling import SHARED_BYTES, configure, likely_variants
from mxmoe.packing import Packed
from mxmoe.shuffle import round_up
from mxmoe.stages import CYCLES

PLAIN = Features(CONTEST.carry, True, True, False, False, True)


def launches(tokens, hidden, width, rounding, dtype=torch.bfloat16, **extras):
    def meta(*shape, dtype=torch.uint8):
        return torch.empty(shape, dtype=dtype, device="meta")

    packed = Packed(meta(33, 1, 1), meta(1))
    x, ids = meta(tokens, hidden, dtype=dtype), meta(tokens, 9, dtype=torch.int32)
    experts = Experts(packed, packed, hidden, width, **extras)
    return backend.hopper_launches(x, experts, ids.float(), ids, x, rounding, dtype is torch.bfloat16)


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    monkeypatch.setattr(backend, "multiprocessors", lambda device: 132)


GPT_OSS = {"gate_up_bias": torch.empty(1), "down_bias": torch.empty(1), "swiglu": SwiGLU(1.702, 7.0, 1.0)}


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "rounding", "extras"),
    [
        pytest.param(16, 7168, 512, CONTEST, {}, id="small-mxfp4"),
        pytest.param(512, 7168, 512, CONTEST, {}, id="large-mxfp4"),
        pytest.param(512, 7168, 512, None, {}, id="large-bf16"),
        pytest.param(16, 2880, 2880, None, {"dtype": torch.float16, **GPT_OSS}, id="small-odd-biased-combined"),
        pytest.param(512, 2880, 736, CONTEST, GPT_OSS, id="large-odd-biased"),
        pytest.param(512, 2880, 2880, CONTEST, GPT_OSS, id="large-odd-biased-int8-down"),
        pytest.param(512, 7168, 2048, CONTEST, {}, id="large-int8-down"),
    ],
)
def test_kernels_compile_to_the_intended_code(tokens, hidden, width, rounding, extras, tmp_path):
    target = GPUTarget("cuda", 90, 32)
    planned = launches(tokens, hidden, width, rounding, **extras)
    compiled = [kernel.compile(arguments, target) for kernel, _, arguments in planned]
    assert all(kernel.metadata.shared <= 227 * 1024 for kernel in compiled)
    # The kernel addresses shared memory and barriers 8 to 11 by itself, so Triton's own must lie apart from them.
    ptx, config = compiled[1].asm["ptx"], planned[1].kernel.constants["C"]
    assert min(map(int, re.findall(r"global_smem\+(\d+)", ptx))) >= config.shared_bytes
    assert max(map(int, re.findall(r"bar(?:rier)?\.sync\s+(\d+)", ptx))) < 8
    (tmp_path / "experts.cubin").write_bytes(compiled[1].asm["cubin"])
    sass = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "experts.cubin"], text=True)
    assert ("IGMMA" in sass) == (tokens == 512 and rounding is not None)
    # Spills in the loader's loops cost 7 to 10%. With the Triton that was timed, only its prologue may have any.
    loader = re.search(rf"(?s)USETMAXREG[^;]*{LOADER_REGISTERS.value:#x} ;(.*?)USETMAXREG", sass)[1]
    assert len(re.findall(r"STL|LDL", loader)) <= 2 or not triton.__version__.startswith("3.6.")
    # Short of registers, ptxas ends a group after every product, and says so only in its verbose log.
    assert 0 < len(re.findall(r"HGMMA.*gsb0", sass)) <= sass.count("HGMMA") // 4
    # ptxas 12.8 can pair a copy with a descriptor in an odd register, which is an illegal instruction.
    assert not re.search(r"desc\[UR\d*[13579]\]", sass)


def test_counting_cycles_takes_kernels_of_its_own():
    target, plain = GPUTarget("cuda", 90, 32), launches(16, 7168, 512, CONTEST)
    token = CYCLES.set(torch.empty(5, dtype=torch.int64, device="meta"))
    counting = launches(16, 7168, 512, CONTEST)
    CYCLES.reset(token)
    for planned in (plain, counting):
        texts = [kernel.compile(arguments, target).asm["ptx"] for kernel, _, arguments in planned]
        assert ["%clock" in text for text in texts] == [planned is counting] * 2


@pytest.mark.parametrize(("hidden", "width", "kernels"), [(7168, 512, 2), (7168, 2048, 2), (2880, 2880, 3)])
def test_token_counts_share_a_few_kernels(hidden, width, kernels):
    assert len({launches(tokens, hidden, width, CONTEST)[1].kernel for tokens in range(1, 3000, 7)}) == kernels


@pytest.mark.parametrize(("hidden", "width"), [(7168, 256), (7168, 2048), (2880, 2880), (2048, 32768)])
@pytest.mark.parametrize("rounding", [CONTEST, None])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_largest_piece_takes_no_more_scratch_than_documented(hidden, width, rounding, dtype):
    tokens = piece_tokens(33, hidden, width, 9, dtype is torch.bfloat16, rounding is not None)
    kernel, _, arguments = launches(tokens, hidden, width, rounding, dtype)[1]
    scratch = arguments[kernel.function.arg_names.index("scratch")]
    assert scratch.nbytes <= PIECE_BYTES + 20e6 + 33 * 60 * round_up(width)


@pytest.mark.parametrize("rounding", [CONTEST, None])
def test_every_task_has_a_variant_and_room(rounding):
    for slots, experts in product([1, 9, 1000, 70_000], [1, 33, 257, 600, 4096]):
        features = PLAIN._replace(carry=rounding.carry if rounding else 0)
        config = configure(slots // 9, slots, experts, 7168, 256, features)
        assert max(variant.tokens for variant in config.variants if variant.down) == config.tile
        assert max(v.tokens for v in config.variants if v.gate_up and not v.int8) == config.bf16_tile
        assert config.shared_bytes <= SHARED_BYTES and config.ring_bytes >= 2 * 70 * 1024
        assert 1 <= len(likely_variants(config, slots, experts)) <= 6


def test_flags_override_tiles_and_route(monkeypatch):
    monkeypatch.setenv("MXMOE_TILES", "64+16")
    monkeypatch.setenv("MXMOE_ROUTE", "INT8")
    config = configure(1, 9, 257, 7168, 256, PLAIN)
    assert [variant.tokens for variant in config.variants if variant.int8] == [16, 64]


@pytest.mark.parametrize(
    ("flag", "value"), [("TILES", "16+20"), ("TILES", "big"), ("TILES", "128"), ("TILES", "24"), ("ROUTE", "fp8")]
)
def test_a_bad_flag_is_named(flag, value, monkeypatch):
    monkeypatch.setenv(f"MXMOE_{flag}", value)
    with pytest.raises(ValueError, match=f"MXMOE_{flag} must"):
        configure(1, 9, 257, 7168, 256, PLAIN)
