"""Generate text with a real MoE model whose experts run in MXFP4.

    python examples/granite.py "Why is the sky blue?"

The first run downloads 2.7 GB from Hugging Face. `benchmarks/models.py` compares speed and accuracy with the original.
"""

import time
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import mxmoe


@click.command(help=__doc__)
@click.argument("prompt", default="Explain in three sentences what a mixture-of-experts model is.")
@click.option("--model", "name", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="A hub name or a folder.")
@click.option("--activations", type=click.Choice(["bf16", "mxfp4"]), default="bf16")
@click.option("--tokens", type=click.IntRange(1), default=128, help="The most to generate.")
@click.option("--device", default="cpu")
def main(prompt: str, name: str, activations: str, tokens: int, device: str) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    before = model.get_memory_footprint()
    mxmoe.patch(model, activations=activations).to(device)

    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    model.generate(**inputs, max_new_tokens=1)  # compiles the kernels, or loads them from the cache
    printer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    start = time.perf_counter()
    made = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=printer).shape[1]
    made, seconds = made - inputs.input_ids.shape[1], time.perf_counter() - start
    click.echo(f"\n{made} tokens in {seconds:.1f} s, prompt included: {made / seconds:.1f} tokens/s")
    click.echo(f"weights: {model.get_memory_footprint() / 1e9:.2f} GB, down from {before / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
