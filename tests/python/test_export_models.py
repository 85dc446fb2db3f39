"""Whole models as bundles, under flyback-run with an empty environment."""

import copy
import subprocess
from pathlib import Path

import pytest
import torch
from bundles import assert_matches, exported, on, target_of
from models import download, padded_batch, random_model, transformers
from processes import run_python
from safetensors.torch import load_file, save_file
from torch.export import Dim

import flyback
from flyback.testing import (
    _contract,
    instantiate_device_type_tests,
    instantiate_parametrized_tests,
    parametrize,
    subtest,
)

RUNNER = Path(flyback._core.__file__).parent / "bin" / "flyback-run"
PRETRAINED = {
    "gpt2": (transformers.AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2"),
    "bert": (transformers.AutoModel.from_pretrained, "google-bert/bert-base-uncased"),
    "vit": (transformers.AutoModelForImageClassification.from_pretrained, "google/vit-base-patch16-224"),
}


def calls_for(name, model):
    """The example, and then other sizes."""
    if name in ("vit", "resnet"):
        images = torch.randn(3, 3, 224, 224).to(next(model.parameters()).dtype)
        return [{"pixel_values" if name == "vit" else "x": images[:count]} for count in (2, 1, 3)]
    batch = padded_batch("cpu", model.config.vocab_size)
    return [{key: value[:rows, :length] for key, value in batch.items()} for rows, length in ((2, 9), (1, 1), (3, 24))]


def program_for(name, model, example):
    constants = {"use_cache": False} if name in ("gpt2", "llama") else {}
    dims = dict.fromkeys([0] if name in ("vit", "resnet") else [0, 1], Dim.DYNAMIC)
    shapes = dict.fromkeys(example, dims) | dict.fromkeys(constants)
    return torch.export.export(model, (), example | constants, dynamic_shapes=shapes), constants


def assert_runs_as_eager(path, model, calls, constants, device):
    def by_name(result):
        return {"output0": result} if isinstance(result, torch.Tensor) else dict(result)

    precise_model = copy.deepcopy(model).to(device, torch.float64)
    for inputs in calls:
        save_file({key: value.contiguous().clone() for key, value in inputs.items()}, path.parent / "in.safetensors")
        command = [RUNNER, path, "--inputs", "in.safetensors", "--outputs", "out.safetensors", "--device", device]
        run = subprocess.run(command, env={}, cwd=path.parent, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stderr
        with torch.no_grad():
            expected = by_name(model.to(device)(**on(device, inputs), **constants))
            precise = by_name(precise_model(**_contract.in_float64(on(device, inputs)), **constants))
        got = load_file(path.parent / "out.safetensors", device)
        assert got.keys() == expected.keys()
        for key, value in got.items():
            _contract.assert_same_types(value, expected[key], key)
            _contract.assert_same_values(value, expected[key], precise[key], key)


@instantiate_parametrized_tests
class TestPretrained:
    @pytest.mark.pretrained
    @parametrize(
        "name",
        ["gpt2", "resnet", *(subtest(name, name, [pytest.mark.slow]) for name in ("bert", "vit"))],
        name_fn=str,
    )
    def test_matches_eager(self, name, tmp_path):
        if name == "resnet":
            model = download(pytest.importorskip("timm").create_model, "resnet18.a1_in1k", pretrained=True).eval()
        else:
            model = download(*PRETRAINED[name]).eval()
        example, *calls = calls_for(name, model)
        program, constants = program_for(name, model, example)
        flyback.export(program, tmp_path / "model.flyback", target=target_of("cpu"))
        assert_runs_as_eager(tmp_path / "model.flyback", model, calls, constants, "cpu")


class TestExportedWithNoGpu:
    @parametrize("name", ["gpt2", "llama", "bert", "vit", "resnet"], name_fn=str)
    def test_matches_eager(self, device, name, tmp_path):
        model = random_model(name, device).cpu()
        example, *calls = calls_for(name, model)
        program, constants = program_for(name, model, example)
        torch.export.save(program, tmp_path / "model.pt2")
        command = ["-m", "flyback", "export", tmp_path / "model.pt2", "--target", target_of(device)]
        export = run_python(*command, CUDA_VISIBLE_DEVICES="")
        assert export.returncode == 0, export.stderr
        assert_runs_as_eager(tmp_path / "model.flyback", model, calls, constants, device)


instantiate_device_type_tests(TestExportedWithNoGpu, globals(), only_for="cuda")


def test_a_dynamic_cache_passes_in_and_out_as_plain_data(tmp_path):
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = random_model("llama", "cpu")

        def forward(self, ids, past):
            cache = transformers.DynamicCache()
            for layer, (keys, values) in enumerate(past):
                cache.update(keys, values, layer)
            logits = self.model(ids, past_key_values=cache).logits
            return logits, [(layer.keys, layer.values) for layer in cache.layers]

    def arguments(new, old):
        return torch.randint(500, (1, new)), [
            (torch.randn(1, 2, old, 16), torch.randn(1, 2, old, 16)) for _ in range(2)
        ]

    step, length = Step().eval(), {2: Dim.DYNAMIC}
    shapes = ({1: Dim.DYNAMIC}, [(length, length)] * 2)
    bundle = exported(tmp_path, "cpu", step, *arguments(3, 5), dynamic_shapes=shapes)
    for sizes in [(1, 1), (1, 9), (4, 2)]:
        assert_matches(bundle, "cpu", step, *arguments(*sizes))


def test_a_small_llama_for_both_devices_from_a_saved_program(tmp_path):
    """The examples are slices, so the program has guards and symbols for their strides."""
    model = random_model("llama", "cpu")
    example, *calls = calls_for("llama", model)
    program, constants = program_for("llama", model, example)
    torch.export.save(program, tmp_path / "model.pt2")
    path = tmp_path / "model.flyback"
    flyback.export(torch.export.load(tmp_path / "model.pt2"), path, target=[target_of("cpu"), "sm_90"])
    assert_runs_as_eager(path, model, calls, constants, "cpu")
