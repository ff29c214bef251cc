"""A whole transformers model before and after `mxmoe.patch`: speed, memory and perplexity.

    python -m benchmarks.models granite    # trained weights, on the CPU
    python -m benchmarks.models qwen3      # random weights of Qwen3-30B-A3B's width, on a GPU

The contenders take turns, and each figure is the median of its turns.
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import torch
import transformers
from tabulate import tabulate
from torch import Tensor

import mxmoe

WINDOW = 512  # tokens of context for perplexity
QWEN3_30B = {"hidden_size": 2048, "num_experts": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8}


class Clock:
    """Notes when `generate` hands over the prompt and each step's tokens, which it copies to the host first."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompts: Tensor, steps: int) -> list[float]:
    clock = Clock()
    options = {"min_new_tokens": steps, "max_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
    model.generate(prompts, attention_mask=torch.ones_like(prompts), streamer=clock, **options)
    return clock.times


def decode_rate(prompts: Tensor, steps: int, model: Any) -> float:
    times = generate(model, prompts, steps + 1)
    return len(prompts) * steps / (times[-1] - times[1])


def prefill_rate(prompts: Tensor, model: Any) -> float:
    start, first_token = generate(model, prompts, 1)
    return prompts.numel() / (first_token - start)


@torch.no_grad()
def graph_rate(prompts: Tensor, steps: int, model: Any) -> float:
    """Decode steps replayed from a CUDA graph, which leaves out Python. `generate` too decodes with `batched_mm`."""
    cache = transformers.StaticCache(model.config, max_cache_len=prompts.shape[1] + steps + 2)
    token = model(prompts, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
    default = model.config._experts_implementation
    model.set_experts_implementation("batched_mm" if default == "grouped_mm" else default)

    def step() -> None:
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    model.set_experts_implementation(default)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        graph.replay()
    torch.cuda.synchronize()
    return len(prompts) * steps / (time.perf_counter() - start)


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    return float(torch.stack([model(window, labels=window).loss for window in windows[:, None]]).mean().exp())


def contenders(model: Any) -> dict[str, Any]:
    patched = mxmoe.patch(copy.deepcopy(model))
    quantised = copy.deepcopy(patched)
    for module in quantised.modules():
        if hasattr(module, "activations"):
            module.activations = "mxfp4"
    return {"transformers": model, "mxmoe, bf16 activations": patched, "mxmoe, mxfp4 activations": quantised}


def race(title: str, rate: Callable[[Any], float], models: dict[str, Any], turns: int) -> list[str]:
    """One row of the table. A first turn warms up and is not counted."""
    samples = [[rate(model) for model in models.values()] for _ in range(turns + 1)][1:]
    base, *ours = map(statistics.median, zip(*samples, strict=True))
    row = [f"{title}, tokens/s", f"{base:,.1f}", *(f"{rate:,.1f} ({rate / base:.2f}x)" for rate in ours)]
    click.echo("  ".join(row), err=True)
    return row


def report(models: dict[str, Any], rows: list[list[str]], hardware: str) -> None:
    sizes = ["Weights, GB", *(f"{model.get_memory_footprint() / 1e9:.2f}" for model in models.values())]
    click.echo(f"\n{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    click.echo(tabulate([*rows, sizes], ["", *models], "github", disable_numparse=True))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--model", "name", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="A hub name or a folder.")
@click.option("--text", type=click.Path(exists=True, path_type=Path), help="By default, Python's language reference.")
@click.option("--windows", type=click.IntRange(1), default=16, help=f"Of {WINDOW} tokens, evenly spread over the text.")
@click.option("--turns", type=click.IntRange(1), default=5)
def granite(name: str, text: Path | None, windows: int, turns: int) -> None:
    """A trained model on the CPU."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    prose = text.read_text("utf-8-sig") if text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(prose, verbose=False).input_ids)
    if len(tokens) < windows * WINDOW:
        raise click.UsageError(f"{windows} windows need {windows * WINDOW} tokens, and the text has {len(tokens)}")
    samples = tokens.unfold(0, WINDOW, len(tokens) // windows)[:windows]
    models = contenders(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))
    rows = [
        race("Decode", partial(decode_rate, samples[:1, :32], 32), models, turns),
        race(f"Prefill of {WINDOW}", partial(prefill_rate, samples[:1]), models, turns),
        ["Perplexity", *(f"{perplexity(model, samples):.2f}" for model in models.values())],
    ]
    report(models, rows, f"{name}, {torch.get_num_threads()} CPU threads")


@main.command()
@click.option("--layers", type=click.IntRange(1), default=12, help="The real model has 48.")
@click.option("--prefill", type=click.IntRange(1), multiple=True, default=(512, 4096), help="Prompt lengths.")
@click.option("--batch", type=click.IntRange(1), multiple=True, default=(1, 32), help="Sequences decoded together.")
@click.option("--turns", type=click.IntRange(1), default=3)
@click.option("--device", default="cuda")
def qwen3(layers: int, prefill: tuple[int, ...], batch: tuple[int, ...], turns: int, device: str) -> None:
    """A randomly initialised Qwen3-MoE of real width."""
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which would count as decode time
    config = transformers.AutoConfig.for_model("qwen3_moe", num_hidden_layers=layers, head_dim=128, **QWEN3_30B)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    models, on_gpu = contenders(model), model.device.type == "cuda"

    def prompts(*shape: int) -> Tensor:
        return torch.randint(config.vocab_size, shape, device=device)

    rates = {f"Prefill of {n}": partial(prefill_rate, prompts(1, n)) for n in prefill}
    rates |= {f"Decode, batch {n}": partial(decode_rate, prompts(n, 16), 16) for n in batch}
    rates |= {f"Decode in a CUDA graph, batch {n}": partial(graph_rate, prompts(n, 16), 16) for n in batch if on_gpu}
    rows = [race(title, rate, models, turns) for title, rate in rates.items()]
    report(models, rows, f"Qwen3-MoE with {layers} layers, {torch.cuda.get_device_name() if on_gpu else device}")


if __name__ == "__main__":
    main()
