"""Whole models for the tests."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def download(load, name, **options):
    try:
        return load(name, **options)
    except Exception as error:  # The hub's clients raise many types.
        pytest.skip(f"cannot download {name}: {type(error).__name__}: {error}")


def padded_batch(device, vocabulary):
    lengths = torch.tensor([[24], [9], [17]], device=device)
    mask = (torch.arange(24, device=device) < lengths).long()
    return {"input_ids": torch.randint(1, vocabulary, (3, 24), device=device) * mask, "attention_mask": mask}


def random_model(name, device):
    """At full width in bfloat16 on a GPU; small and in float32 on the CPU."""
    size = SMALL if device == "cpu" else {}
    words = {"vocab_size": 500} if device == "cpu" else {}
    if name == "gpt2":
        size = {"n_embd": 64, "n_layer": 2, "n_head": 4} if size else {"n_layer": 6}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, **words, bos_token_id=0, eos_token_id=0))
    elif name == "llama":
        size = size or {
            "hidden_size": 1024,
            "intermediate_size": 2816,
            "num_hidden_layers": 4,
            "num_attention_heads": 8,
        }
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**size, **words, num_key_value_heads=2))
    elif name == "bert":
        model = transformers.BertModel(transformers.BertConfig(**size, **words))
    elif name == "vit":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**size, num_labels=100))
    else:
        model = pytest.importorskip("torchvision").models.resnet18()
    return model.to(device, torch.float32 if device == "cpu" else torch.bfloat16).eval()
