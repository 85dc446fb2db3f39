"""What only a machine with a GPU can show of bundles."""

import runpy
import subprocess

import torch
import torch.nn.functional as F
import transformers
from bundles import Function, target_of
from processes import run_python
from safetensors.torch import load_file, save_file
from test_cpp_example import EXAMPLE, build
from torch import nn

import flyback
from flyback.testing import assert_close, dtypes, instantiate_device_type_tests


class TestOnGpu:
    def test_a_model_on_the_gpu_exports_for_it_and_runs_on_the_current_stream(self, device, tmp_path):
        def attend(model, x):
            heads = model.layer(x).unflatten(2, (2, 32)).transpose(1, 2)
            return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

        model = Function(attend, layer=nn.Linear(16, 64)).to(device, torch.bfloat16).requires_grad_(False)
        x = torch.randn(3, 150, 16, device=device, dtype=torch.bfloat16)
        dims = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
        flyback.export(model, (x[:2, :9].clone(),), tmp_path / "m.flyback", dynamic_shapes=((dims,),))
        bundle = flyback.load(tmp_path / "m.flyback")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for part in (x, x[:1, :1]):
                torch.cuda._sleep(10**8)  # so that work on another stream would come too soon
                late = part * 2
                assert_close(bundle(late), model(late), rtol=0.03, atol=0.03)

    def test_one_bundle_follows_its_inputs(self, device, tmp_path):
        model, x = Function(lambda _, x: x.sin() + 1), torch.randn(5)
        targets = [target_of("cpu"), target_of(device)]
        flyback.export(model, (x,), tmp_path / "m.flyback", target=targets, options={"codegen": "cuda"})
        bundle = flyback.load(tmp_path / "m.flyback")
        for given in (x, x.to(device), x):
            assert_close(bundle(given), model(given))
        assert_close(torch.from_numpy(flyback.load(tmp_path / "m.flyback", device)(x.numpy())), model(x))

    @dtypes(torch.bfloat16, torch.float64)
    def test_a_gathered_folder_runs_when_moved(self, device, dtype, tmp_path):
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 4)).to(dtype)
        x = torch.randn(2, 3, 8, 8).to(dtype)
        flyback.export(model, (x,), tmp_path / "m.flyback", target=target_of(device))
        gathered = run_python("-m", "flyback", "export", tmp_path / "m.flyback", "--with-runtime", tmp_path / "here")
        assert gathered.returncode == 0, gathered.stderr
        folder = (tmp_path / "here").rename(tmp_path / "there")
        save_file({"input": x}, folder / "in.safetensors")
        command = ["./flyback-run", "m.flyback", "--inputs", "in.safetensors", "--outputs", "out.safetensors"]
        subprocess.run(command, cwd=folder, env={}, check=True)
        got = load_file(folder / "out.safetensors")["output0"]
        assert_close(got, model(x).detach(), rtol=0, atol=8 * torch.finfo(dtype).eps)
        for library in folder.glob("lib*"):
            library.unlink()  # pytest would keep their gigabyte

    def test_the_example_generates_until_the_cache_is_full(self, device, tmp_path):
        config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=26, initializer_range=0.5)
        model = transformers.GPT2LMHeadModel(config).eval()
        tokens = [7, 4, 24]
        with torch.no_grad():
            while len(tokens) < 13:
                tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
        export_model = runpy.run_path(str(EXAMPLE / "export.py"))["export_model"]
        export_model(model, tmp_path / "distilgpt2.flyback", 12, [target_of(device)])
        (tmp_path / "vocabulary.txt").write_text("".join(f"{ord('a') + token:x}\n" for token in range(26)))
        program = build(tmp_path / "build")
        fits, overflows = (
            subprocess.run([program, tmp_path, "hey", count], env={}, capture_output=True, text=True, check=False)
            for count in ("10", "11")
        )
        assert fits.stdout.startswith("".join(chr(ord("a") + token) for token in tokens)), fits.stderr
        assert overflows.returncode == 1
        assert "out of range" in overflows.stderr


instantiate_device_type_tests(TestOnGpu, globals(), only_for="cuda")
