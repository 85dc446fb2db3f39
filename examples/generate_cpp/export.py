"""Exports distilgpt2 with a static key-value cache, and writes the vocabulary that generate.cpp needs."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

import flyback

MODEL = "distilbert/distilgpt2"


def export_model(model: Any, path: Path, cache_length: int, target: list[str] | None = None) -> None:
    model.generation_config.use_cache = True
    model.generation_config.cache_implementation = "static"
    wrapper = TorchExportableModuleForDecoderOnlyLM(model.eval(), batch_size=1, max_cache_len=cache_length)
    # One program serves both the prompt and the single tokens after it.
    length = torch.export.Dim("length", min=1, max=cache_length)
    program = wrapper.export(
        input_ids=torch.zeros(1, 3, dtype=torch.long),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
    )
    flyback.export(program, path=path, target=target)


def write_vocabulary(tokenizer: Any, path: Path) -> None:
    """A line for each token, with its bytes in hexadecimal: a token may hold a newline, or part of a character."""
    # GPT-2 spells printable bytes as themselves, and the others as the characters from U+0100 on.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(0x100 + place): byte for place, byte in enumerate(others)}
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    path.write_text("".join(bytes(map(byte_of.__getitem__, token)).hex() + "\n" for token in tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where distilgpt2.flyback and vocabulary.txt go")
    parser.add_argument("--target", action="append", help="cpu, or a GPU such as sm_90; may be repeated")
    parser.add_argument("--cache-length", type=int, default=128, help="the most tokens that a text may have")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    export_model(model, arguments.folder / "distilgpt2.flyback", arguments.cache_length, arguments.target)
    write_vocabulary(AutoTokenizer.from_pretrained(MODEL), arguments.folder / "vocabulary.txt")


if __name__ == "__main__":
    main()
