"""Compiles distilgpt2 with flyback, generates text, and compares tokens and speed with eager PyTorch."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tiny_transformer import TinyTransformer

MODEL = "distilbert/distilgpt2"
PROMPT = "The best way to learn about the stars is"
NEW_TOKENS = 40
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Writer(NamedTuple):
    model: torch.nn.Module
    generate: Callable[[], list[int]]
    decode: Callable[[list[int]], Any]


def hub_answers() -> bool:
    """Asks once and briefly, where from_pretrained would keep retrying."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(MODEL, "config.json"), timeout=5)
    except Exception:
        return False
    return True


def pretrained() -> Writer:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.set_verbosity_error()
    offline = not hub_answers()
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=offline)
    model.to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, local_files_only=offline)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(DEVICE)

    def generate() -> list[int]:
        tokens = model.generate(
            **prompt,
            do_sample=False,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            no_repeat_ngram_size=2,
            cache_implementation="static",  # every step after the first then has the same shapes
            disable_compile=True,  # on a GPU, transformers would otherwise bring in Inductor
        )
        return tokens[0, -NEW_TOKENS:].tolist()

    return Writer(model, generate, tokenizer.decode)


def built_in() -> Writer:
    torch.manual_seed(0)
    model = TinyTransformer().to(DEVICE).eval()
    return Writer(model, lambda: model.generate(PROMPT.encode(), NEW_TOKENS), lambda tokens: f" {bytes(tokens)!r}")


def timed(generate: Callable[[], list[int]], runs: int) -> tuple[list[int], float]:
    """The tokens, and the median seconds of a run."""
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        tokens = generate()
        seconds.append(time.perf_counter() - start)
    return tokens, statistics.median(seconds)


def main() -> None:
    try:
        model, generate, decode = pretrained()
    except (ImportError, OSError) as error:
        print(f"Could not get {MODEL}: {str(error).splitlines()[0]}")
        print("Using a small built-in transformer instead. Its weights are random, so its text is noise.")
        model, generate, decode = built_in()

    expected, eager_seconds = timed(generate, runs=5)

    print(f"Compiling for the {'GPU' if DEVICE == 'cuda' else 'CPU'}...", flush=True)
    model.forward = torch.compile(model.forward, backend="flyback", dynamic=False)
    first_tokens, first_seconds = timed(generate, runs=1)
    tokens, seconds = timed(generate, runs=5)

    print(f"\n{PROMPT}{decode(tokens)}\n")
    print(f"compile  {first_seconds:6.1f} s, with PyTorch's tracing and the first run")
    print(f"eager    {NEW_TOKENS / eager_seconds:6.1f} tokens/s")
    print(f"flyback  {NEW_TOKENS / seconds:6.1f} tokens/s, {eager_seconds / seconds:.2f}x eager")
    if not first_tokens == tokens == expected:
        raise SystemExit(f"The tokens differ from eager's, which read:\n{PROMPT}{decode(expected)}")
    print("The tokens equal eager's.")


if __name__ == "__main__":
    main()
