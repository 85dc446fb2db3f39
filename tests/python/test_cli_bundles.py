"""`flyback export` and `flyback inspect`, and the native files that come with the package."""

import re
import shutil
import subprocess

import pytest
import torch
from processes import TIMEOUT_SECONDS, run_python
from safetensors.torch import load_file, save_file
from transformers.modeling_outputs import CausalLMOutput

import flyback
from flyback._cli import main
from flyback._with_runtime import INSTALLED
from flyback.testing import assert_close

RUNTIME = INSTALLED / "lib/libflyback_runtime.so.1"


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 48)

    def forward(self, hidden):
        return CausalLMOutput(logits=self.linear(hidden).relu())


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """In a process of its own, where nothing has registered Transformers' output class."""
    folder, eager = tmp_path_factory.mktemp("export"), Head().requires_grad_(False)
    torch.export.save(torch.export.export(eager, (torch.randn(16, 32),)), folder / "head.pt2")
    result = run_python("-m", "flyback", "export", folder / "head.pt2", "--with-runtime", folder / "gathered")
    assert result.returncode == 0, result.stderr
    return folder, eager


def test_gathered_folder_runs_elsewhere_with_an_empty_environment(exported, tmp_path):
    folder, eager = exported
    moved = shutil.move(folder / "gathered", tmp_path / "moved")
    libraries = {"libdnnl.so.3", "libgomp.so.1"}
    assert {path.name for path in moved.iterdir()} == {
        "head.flyback",
        "flyback-run",
        RUNTIME.name,
        "licenses",
        *libraries,
    }
    assert any(moved.glob("licenses/onednn*/LICENSE*"))

    hidden = torch.randn(16, 32)
    save_file({"hidden": hidden}, moved / "in.safetensors")
    command = ["./flyback-run", "head.flyback", "--inputs", "in.safetensors", "--outputs", "out.safetensors"]
    run(*command, cwd=moved, env={})
    assert_close(load_file(moved / "out.safetensors"), {"logits": eager(hidden).logits})
    loaded = run(*command, cwd=moved, env={"LD_DEBUG": "files"}).stderr
    assert all(f"calling init: {moved.resolve() / name}" in loaded for name in libraries)


def test_gathers_no_library_that_a_bundle_does_not_need(tmp_path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.randn(3),)), tmp_path / "relu.pt2")
    bundle, gathered = tmp_path / "named.flyback", tmp_path / "gathered"
    assert main(["export", str(tmp_path / "relu.pt2"), "-o", str(bundle), "--target", "cpu"]) == 0
    assert main(["export", str(bundle), "--with-runtime", str(gathered)]) == 0
    assert not any(gathered.glob("libdnnl*"))
    assert flyback.load(gathered / bundle.name)(torch.tensor([-1.0, 0, 2])).tolist() == [0, 0, 2]


def test_inspect(exported, tmp_path, capsys):
    bundle = exported[0] / "head.flyback"
    assert main(["inspect", str(bundle), "--verify"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ["hidden", "logits", "oneDNN", "match their checksums"])

    contents = bytearray(bundle.read_bytes())
    contents[contents.index(exported[1].linear.bias.numpy().tobytes())] ^= 1
    altered = tmp_path / "altered.flyback"
    altered.write_bytes(contents)
    assert main(["inspect", str(altered)]) == 0
    assert main(["inspect", str(altered), "--verify"]) == 1
    assert "checksum" in capsys.readouterr().err
    with pytest.raises(flyback.InputError, match="checksum"):
        flyback.load(altered, verify=True)


def test_bad_files_and_options(exported, tmp_path, capsys):
    program, bundle, text = exported[0] / "head.pt2", exported[0] / "head.flyback", tmp_path / "text.pt2"
    text.write_text("not an archive")
    for arguments, message in [
        (["export", tmp_path / "absent.pt2"], "No such file.*absent.pt2"),
        (["export", text], "text.pt2 is not an archive"),
        (["export", program, "-o", program], "would replace"),
        (["export", program, "--import", "no_such_module"], "cannot import 'no_such_module'"),
        (["export", bundle], "is a bundle already"),
        (["inspect", text], "text.pt2"),
    ]:
        assert main(list(map(str, arguments))) == 1
        assert re.search(message, capsys.readouterr().err)


def test_an_unregistered_class_is_named_with_the_cure(tmp_path, capsys):
    class Box:
        def __init__(self, content):
            self.content = content

    class Boxer(torch.nn.Module):
        def forward(self, x):
            return Box(x + 1)

    pytree = torch.utils._pytree
    flatten, unflatten = lambda box: ([box.content], None), lambda parts, _: Box(*parts)
    pytree.register_pytree_node(Box, flatten, unflatten, serialized_type_name="boxes.Box")
    torch.export.save(torch.export.export(Boxer(), (torch.ones(2),)), tmp_path / "boxer.pt2")
    pytree._deregister_pytree_node(Box)
    assert main(["export", str(tmp_path / "boxer.pt2")]) == 1
    assert re.search(r"boxes\.Box.*--import", capsys.readouterr().err, re.DOTALL)


def test_doctor_reports_the_libraries_of_bundles(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^oneDNN: 3\.\d+\.\d+, .*libdnnl", printed, re.MULTILINE)
    assert torch.version.cuda is None or re.search(r"^cuDNN: 9\.", printed, re.MULTILINE)


def test_runtime_is_small_and_stands_alone(tmp_path):
    run("strip", "-o", tmp_path / "stripped", RUNTIME)
    assert (tmp_path / "stripped").stat().st_size <= 2_000_000
    for binary in [RUNTIME, INSTALLED / "bin/flyback-run"]:
        needed = re.findall(r"NEEDED\s+(\S+?)\.so", run("objdump", "-p", binary).stdout)
        names = {name for name in needed if not name.startswith("ld-linux")}
        assert {"libc"} <= names <= {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s"}
    assert re.search(rf"SONAME\s+{RUNTIME.name}\n", run("objdump", "-p", RUNTIME).stdout)
    assert b"nvrtcCompileProgram" not in RUNTIME.read_bytes()

    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", RUNTIME).stdout.splitlines()}
    header = (INSTALLED / "include/flyback/flyback.h").read_text()
    assert exported == set(re.findall(r"^FLYBACK_API .*?(\w+)\(", header, re.MULTILINE))
