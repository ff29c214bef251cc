"""The other public functions on a GPU, small and large, each beside a yardstick: python -m benchmarks.gpu_functions"""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import mxmoe
from benchmarks.cpu_functions import LAYERS, Call, Race, layer, routing, table
from benchmarks.models import QWEN3_30B


def stored_layer(name: str, count: int, hidden: int, width: int) -> Iterator[Race]:
    sizes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    tensors = {
        f"model.layers.0.mlp.experts.{expert}.{matrix}.{part}": torch.randint(115, 125, (rows, columns // per)).byte()
        for expert in range(count)
        for matrix, (rows, columns) in sizes.items()
        for part, per in (("weight", 2), ("weight_scale", 32))
    }
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, path := Path(folder, "model.safetensors"))
        ours = partial(mxmoe.Experts.from_checkpoint, folder, 0, device="cuda")
        yield f"`Experts.from_checkpoint`, {name}", ours, "safetensors' `load_file`", partial(load_file, path, "cuda")
        experts = ours()
    x = torch.randn(1, hidden).bfloat16()
    slots = partial(mxmoe.route, torch.randn(1, count - 1), 8)
    shared = partial(mxmoe.fused_moe, x, experts.with_shared(1), *slots())
    plain = partial(mxmoe.fused_moe, x, experts, *slots(shared=1))
    yield f"`fused_moe`, `with_shared`, T = 1, {name}", shared, "its slot from `route`", plain


def patching() -> Iterator[Race]:
    config = partial(transformers.AutoConfig.for_model, "qwen3_moe", num_hidden_layers=2, vocab_size=1024, **QWEN3_30B)

    def build() -> torch.nn.Module:
        with torch.device("cuda"):
            return transformers.AutoModelForCausalLM.from_config(config(), dtype=torch.bfloat16)

    yield "Building and `patch`", lambda: mxmoe.patch(build(), progress=False), "building alone", build


def on_gpu(races: Iterator[Race]) -> Iterator[Race]:
    """A default device slows every call of torch, so it holds only while a race is set up."""
    while True:
        with torch.device("cuda"):
            race = next(races, None)
        if race is None:
            return
        yield race


def each_s(call: Call, number: int) -> float:
    """Calls follow each other with no wait between them, so the slower of the host and the GPU counts."""
    began = time.perf_counter()
    for _ in range(number):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / number


def main() -> None:
    torch.manual_seed(0)
    layers = [races(name, *sizes) for name, sizes in LAYERS.items() for races in (layer, stored_layer)]
    races = on_gpu(chain(routing(1), routing(16384), *layers, patching()))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{table(races, each_s)}")


if __name__ == "__main__":
    main()
