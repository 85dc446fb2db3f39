"""The work that every backend is measured on: build(name, device) gives (fn, args).

Names: those in KERNELS and SWEEP, and models as BASE_bBATCH[_train|_decode], where BASE is gpt2,
bert, llama, vit or resnet. A _train function returns the loss; _decode is one token after 512.
generation.py runs those in GENERATE.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Work = tuple[Callable[..., Any], tuple[Tensor, ...]]


def _kernels(device: str, dtype: torch.dtype) -> dict[str, Callable[[], Work]]:
    rows = 1 if device == "cuda" else 8  # the CPU gets an eighth of the rows

    def r(*shape: int) -> Tensor:
        return torch.randn(shape[0] // rows, *shape[1:], device=device, dtype=dtype)

    def w(*shape: int) -> Tensor:
        return torch.randn(*shape, device=device, dtype=dtype)

    def rmsnorm_residual(x: Tensor, res: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        h = x + res
        f = h.float()
        return (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * g, h

    def rope(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = q.chunk(2, -1)
        return q * cos + torch.cat((-b, a), -1) * sin

    def labels(n: int, classes: int) -> Tensor:
        return torch.randint(classes, (n // rows,), device=device)

    return {
        "bias_gelu": lambda: (lambda x, b: F.gelu(x + b), (r(16384, 4096), w(4096))),
        "swiglu": lambda: (lambda x: F.silu(x[:, :5504]) * x[:, 5504:], (r(8192, 11008),)),
        "rope": lambda: (rope, (r(8, 32, 2048, 128), w(2048, 128), w(2048, 128))),
        "transpose_add": lambda: (lambda x, y: x + y.t(), (r(8192, 8192), w(8192, 8192 // rows))),
        "dropout_add": lambda: (lambda x, y: F.dropout(x, 0.1) + y, (r(16384, 4096), r(16384, 4096))),
        "rmsnorm_residual": lambda: (rmsnorm_residual, (r(16384, 4096), r(16384, 4096), w(4096))),
        "layernorm": lambda: (lambda x, g, b: F.layer_norm(x, (768,), g, b), (r(65536, 768), w(768), w(768))),
        "softmax": lambda: (lambda x: x.softmax(-1), (r(8192, 8192),)),
        "softmax_wide": lambda: (lambda x: x.softmax(-1), (r(1024, 131072),)),
        "cross_entropy": lambda: (F.cross_entropy, (r(4096, 50257), labels(4096, 50257))),
        "column_sum": lambda: (lambda x: x.sum(0), (r(32768, 4096),)),
        "total_sum": lambda: (lambda x: (x * x).sum(), (r(32768, 4096),)),
        "outer_bmm": lambda: (torch.bmm, (r(1024, 128, 1), r(1024, 1, 512))),
        "many_rand": lambda: (
            lambda *xs: [torch.rand_like(x) * x for x in xs],
            tuple(w(1024 + 64 * i) for i in range(32)),
        ),
        "tiny_call": lambda: (lambda x, y: (x + y).relu(), (w(1024), w(1024))),
        "linear_gelu": lambda: (lambda x, m, b: F.gelu(F.linear(x, m, b)), (r(8192, 768), w(3072, 768), w(3072))),
    }


_SWEEP_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu": lambda x, g: F.gelu(x + g),
    "softmax": lambda x, g: (x * g).softmax(-1),
    "norm": lambda x, g: F.layer_norm(x, g.shape, g),
    "columns": lambda x, g: (x * x).sum(0) * g,
}
_SWEEP_SHAPES = [(2_000_003, 7), (300_001, 50), (40_009, 333), (4099, 5003), (97, 200_003), (8, 4_000_037)]


def _sweep(name: str, device: str, dtype: torch.dtype) -> Work:
    _, op, shape = name.split("_")
    rows, columns = map(int, shape.split("x"))
    return _SWEEP_OPS[op], tuple(torch.randn(s, device=device, dtype=dtype) for s in [(rows, columns), (columns,)])


def new_model(base: str, device: str, for_loss: bool = False) -> Any:
    import transformers as hf

    with torch.device(device):
        if base == "gpt2":
            return hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))
        if base == "bert":
            return hf.BertForMaskedLM(hf.BertConfig()) if for_loss else hf.BertModel(hf.BertConfig())
        if base == "llama":
            return hf.LlamaForCausalLM(
                hf.LlamaConfig(
                    hidden_size=1024,
                    intermediate_size=2816,
                    num_hidden_layers=16,
                    num_attention_heads=16,
                    num_key_value_heads=4,
                    use_cache=False,
                )
            )
        if base == "vit":
            return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))  # type: ignore[call-arg]
        if base == "resnet":
            return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))  # type: ignore[call-arg]
    raise KeyError(base)


def _model(name: str, device: str, dtype: torch.dtype) -> Work:
    import transformers as hf

    base, size, *use = name.split("_")
    batch = int(size.removeprefix("b"))
    length = 128 if batch == 1 and use != ["decode"] else 512
    model = new_model(base, device, for_loss=bool(use))
    if base in ("vit", "resnet"):
        x = torch.randn(batch, 3, 224, 224, device=device, dtype=dtype)
        labels = torch.randint(1000, (batch,), device=device)
    else:
        x = labels = torch.randint(30000, (batch, length), device=device)

    if use == ["train"]:
        model.to(device).train()

        def loss(x: Tensor, labels: Tensor) -> Any:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                return model(x, labels=labels).loss

        vars(loss)["model"] = model  # for its optimizer
        return loss, (x, labels)
    model.to(device, dtype).eval()
    if use == ["decode"]:
        with torch.no_grad():
            past = [(layer.keys, layer.values) for layer in model(x, use_cache=True).past_key_values.layers]

        def step(token: Tensor) -> Any:
            cache = hf.DynamicCache()
            for i, (keys, values) in enumerate(past):
                cache.update(keys, values, i)
            return model(token, past_key_values=cache, use_cache=True).logits

        return step, (x[:, :1].clone(),)
    return (lambda x: model(x)[0]), (x,)


KERNELS = list(_kernels("cpu", torch.float32))
SWEEP = [f"sweep_{op}_{rows}x{columns}" for op in _SWEEP_OPS for rows, columns in _SWEEP_SHAPES]
LAUNCH_BOUND = {"many_rand", "tiny_call"}
LARGE = [name for name in KERNELS if name not in LAUNCH_BOUND]
MEMORY_BOUND = [name for name in LARGE if name != "linear_gelu"]
DECODE = ["gpt2_b1_decode", "llama_b1_decode"]
GENERATE = ["gpt2_generate", "llama_generate"]
MODEL_BASES = ["gpt2", "bert", "llama", "vit", "resnet"]


def models(batch: int) -> list[str]:
    return [f"{base}_b{batch}" for base in MODEL_BASES]


def models_on(device: str) -> list[str]:
    return models(1) + (DECODE + models(16) if device == "cuda" else [])


def training_on(device: str) -> list[str]:
    return [f"{name}_train" for name in (models(1) + models(16) if device == "cuda" else ["gpt2_b1"])]


def trains(name: str) -> bool:
    return name.endswith("_train")


def is_model(name: str) -> bool:
    return name not in KERNELS + GENERATE and not name.startswith("sweep_")


def draws_random_numbers(name: str) -> bool:
    return name in ("dropout_add", "many_rand") or trains(name)


def dtype_on(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def build(name: str, device: str) -> Work:
    dtype = dtype_on(device)
    torch.manual_seed(0)
    if name in KERNELS:
        return _kernels(device, dtype)[name]()
    return (_sweep if name.startswith("sweep_") else _model)(name, device, dtype)
