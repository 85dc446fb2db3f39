"""examples/generate_cpp, built as a user of the wheel builds it."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from models import download
from processes import TIMEOUT_SECONDS, run_python

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/generate_cpp"
PROMPT = "The best way to learn about the stars is"
CACHE_LENGTH = 24


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False, **options)


def build(folder):
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    package = run_python("-m", "flyback", "--cmake-dir").stdout.strip()
    configure = ["-S", EXAMPLE, "-B", folder, f"-Dflyback_DIR={package}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"]
    for arguments in (configure, ["--build", folder]):
        result = run(cmake, *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
    return folder / "generate"


@pytest.mark.pretrained
def test_generates_as_eager_until_the_cache_is_full(tmp_path):
    example = runpy.run_path(str(EXAMPLE / "export.py"))
    tokenizer = download(transformers.AutoTokenizer.from_pretrained, example["MODEL"])
    model = download(transformers.AutoModelForCausalLM.from_pretrained, example["MODEL"])
    prompt = tokenizer(PROMPT, return_tensors="pt")
    length = prompt.input_ids.shape[1]
    most = CACHE_LENGTH - length + 1  # The last token is never fed back.
    with torch.no_grad():
        expected = model.generate(**prompt, do_sample=False, max_new_tokens=most)[0, length:].tolist()

    example["export_model"](model, tmp_path / "distilgpt2.flyback", CACHE_LENGTH)
    example["write_vocabulary"](tokenizer, tmp_path / "vocabulary.txt")
    program = build(tmp_path / "build")

    result = run(program, tmp_path, PROMPT, str(most), env={})
    assert result.returncode == 0, result.stderr
    text, report = result.stdout.rsplit("\n\ntokens: ", 1)
    tokens, speed = report.splitlines()
    assert list(map(int, tokens.split())) == expected
    assert text == PROMPT + tokenizer.decode(expected)
    assert "tokens a second" in speed

    result = run(program, tmp_path, PROMPT, str(most + 1), env={})
    assert result.returncode == 1
    assert "out of range" in result.stderr
    (tmp_path / "distilgpt2.flyback").unlink()  # pytest would keep its 300 MB.
