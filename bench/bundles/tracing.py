"""Builds a workload with random weights, and saves its exported program, its inputs and eager's outputs."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from probes import Figures
from torch import Tensor
from torch.export import Dim, ExportedProgram

from bundles import suite

_LENGTH = 128  # of a text, and of the key-value cache
_TRACED_BATCH = 2  # torch.export would take a batch of 1 for a constant

Case = tuple[list[tuple[Tensor, ...]], Tensor]  # the inputs of some calls, and their outputs end to end
Traceable = tuple[Callable[[], ExportedProgram], Callable[[int], Case]]  # the second takes a batch size


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[0]


class _AddRelu(torch.nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return (x + y).relu()


def _network(name: str, work: suite.Work) -> Any:
    import transformers as hf

    small: Any = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2} if work.tiny else {}
    with torch.device(work.device):
        model: Any
        if name == "bert":
            model = hf.BertModel(hf.BertConfig(**small))
        elif name == "vit":
            model = hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000, **small))
        elif name == "resnet18":
            widths = [8] if work.tiny else [64, 128, 256, 512]
            config = hf.ResNetConfig(layer_type="basic", hidden_sizes=widths, depths=[2] * len(widths), num_labels=1000)
            model = hf.ResNetForImageClassification(config)
        else:
            model = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=name == suite.DECODE, **(small or {"n_layer": 6})))
    return model.to(torch.bfloat16 if work.device == "cuda" else torch.float32).eval()


def _model(name: str, work: suite.Work) -> Traceable:
    network = _network(name, work)
    module = _FirstOutput(network).eval()
    takes_images = name in ("vit", "resnet18")

    def draw(batch: int) -> Tensor:
        if takes_images:
            return torch.randn(batch, 3, 224, 224, device=work.device, dtype=network.dtype)
        return torch.randint(network.config.vocab_size, (batch, _LENGTH), device=work.device)

    def case(batch: int) -> Case:
        x = draw(batch)
        return [(x,)], module(x)

    example, dynamic = draw(_TRACED_BATCH), dict.fromkeys([0] if takes_images else [0, 1], Dim.DYNAMIC)
    return lambda: torch.export.export(module, (example,), dynamic_shapes=(dynamic,)), case


def _decoder(work: suite.Work) -> Traceable:
    from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

    network = _network(suite.DECODE, work)
    tokens = torch.randint(network.config.vocab_size, (1, suite.DECODED_TOKENS), device=work.device)
    logits = network(tokens, use_cache=False).logits
    steps = [(tokens[:, [i]], torch.tensor([i], device=work.device)) for i in range(suite.DECODED_TOKENS)]
    network.generation_config.use_cache = True
    network.generation_config.cache_implementation = "static"
    wrapper = TorchExportableModuleForDecoderOnlyLM(network, batch_size=1, max_cache_len=_LENGTH)
    token, position = steps[0]
    return lambda: wrapper.export(input_ids=token, cache_position=position, strict=True), lambda _: (steps, logits)


def _small_kernel(work: suite.Work) -> Traceable:
    module, inputs = _AddRelu(), tuple(torch.randn(1024, device=work.device) for _ in range(2))
    return lambda: torch.export.export(module, inputs), lambda _: ([inputs], module(*inputs))


def _save(tensor: Tensor, path: Path) -> Figures:
    tensor.contiguous().cpu().view(torch.uint8).numpy().tofile(path)
    return {"file": path.name, "dtype": str(tensor.dtype).removeprefix("torch."), "sizes": list(tensor.shape)}


def _weight_bytes(program: ExportedProgram) -> int:
    """Of parameters, buffers and constants, with tied ones counted once."""
    storages = (t.untyped_storage() for t in itertools.chain(program.state_dict.values(), program.constants.values()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@torch.no_grad()
def trace(name: str, work: suite.Work) -> Figures:
    torch.manual_seed(0)
    special = {suite.DECODE: _decoder, suite.SMALL_KERNEL: _small_kernel}
    export, case = special[name](work) if name in special else _model(name, work)
    cases = {}
    for row, batch in suite.batches(name, work.device).items():
        calls, want = case(batch)
        paths = (work.folder / name / f"{row}.{serial}.bin" for serial in itertools.count())
        cases[row] = {
            "calls": [[_save(tensor, next(paths)) for tensor in inputs] for inputs in calls],
            "want": _save(want, next(paths)),
        }
    start = time.perf_counter()
    program = export()
    trace_s = time.perf_counter() - start
    torch.export.save(program, work.program(name))
    return {"trace_s": round(trace_s, 3), "weight_bytes": _weight_bytes(program), "cases": cases}
