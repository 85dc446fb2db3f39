"""examples/finetune.py, which fails unless its losses follow eager's."""

import re
from pathlib import Path

import pytest
from models import download, transformers
from processes import run_python, run_script, torchrun

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "finetune.py")


@pytest.fixture
def model_is_there():
    download(transformers.AutoConfig.from_pretrained, "distilbert/distilgpt2")


def alone(*arguments):
    result = run_python(EXAMPLE, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_learns(output, ranks):
    losses = [float(loss) for loss in re.findall(r"^ *\d+ +[\d.]+ +([\d.]+)$", output, re.MULTILINE)]
    assert losses[-1] < losses[0], output
    assert re.search(rf"{ranks} rank\(s\), [1-9]\d* launches", output), output


@pytest.mark.parametrize("imports", ["flyback, accelerate", "accelerate, flyback"])
def test_accelerate_takes_the_name(imports):
    script = f"""
    import {imports}
    from accelerate.utils import DynamoBackend, TorchDynamoPlugin
    print(TorchDynamoPlugin("flyback").to_kwargs()["backend"], "OTHER" in DynamoBackend)
    """
    assert run_script(script) == "flyback False"


@pytest.mark.slow
def test_fifty_steps(model_is_there):
    assert_learns(alone(), 1)


@pytest.mark.slow
def test_under_torchrun(model_is_there):
    assert_learns(torchrun(2, EXAMPLE, "--steps=12", CUDA_VISIBLE_DEVICES=""), 2)


@pytest.mark.slow
def test_under_the_trainer(model_is_there):
    assert_learns(alone("--trainer", "--steps=12"), 1)
