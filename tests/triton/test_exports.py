"""What `flyback.triton.export` builds with the Triton on the path. These need neither a GPU nor PyTorch."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from samples import BLACKWELL_SAMPLES, HAS, SAMPLES

from flyback import _core, _triton
from flyback._core import DescriptorPassing
from flyback._triton import building

POINTER, MAP = 8, 128
# CUtensorMapDataType and CUtensorMapSwizzle, from cuda.h.
UINT8, UINT16, UINT32, FLOAT16, FLOAT32, BFLOAT16 = 0, 1, 2, 6, 7, 9
SWIZZLED_BYTES = {0: 0, 1: 32, 2: 64, 3: 128}


class Built(NamedTuple):
    binary: _core.TritonBinary
    compiled: Any

    @property
    def ptx(self):
        return self.compiled.asm["ptx"]

    @property
    def parameters(self):
        """The bytes of each, without the hidden pointers."""
        listed = _core.cubin_parameter_bytes(self.binary.cubin, self.binary.name)
        hidden = len(self.binary.scratch_bytes)
        assert listed[len(listed) - hidden :] == [POINTER] * hidden
        return listed[: len(listed) - hidden]


def parameters_in_ptx(ptx):
    listed = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    found = re.findall(r"\.param .*?\.[bfsu](\d+) .*?_param_\d+(?:\[(\d+)\])?", listed)
    return [max(int(bits) // 8, 1) * int(count or 1) for bits, count in found]


@pytest.fixture
def export(request, tmp_path, monkeypatch):
    """Exports a sample, and gives what was built for each variant."""
    kept = request.config.getoption("keep_bundles")
    built, binary_of = [], building.binary_of

    def record(compiled, *others):
        built.append(Built(binary_of(compiled, *others), compiled))
        return built[-1].binary

    def export(name):
        folder = kept / _triton.version() if kept and name in SAMPLES else tmp_path
        folder.mkdir(parents=True, exist_ok=True)
        path, sample = folder / f"{name}.flyback", (SAMPLES | BLACKWELL_SAMPLES)[name]
        earlier = len(built)
        sample.export(path)
        assert _triton.jit_cache_size(sample.kernel()) == 0
        for each in built[earlier:]:
            assert each.binary.cubin in path.read_bytes()
            assert _core.cubin_parameter_bytes(each.binary.cubin, each.binary.name) == parameters_in_ptx(each.ptx)
            assert re.search(rf"\.(max|req)ntid {32 * each.binary.warps}\b", each.ptx)
        return built[earlier:]

    monkeypatch.setattr(building, "binary_of", record)
    return export


def test_constexprs_none_and_ones_leave_the_launch(export):
    assuming, general = export("specialised")
    assert assuming.parameters == [POINTER, POINTER, 4]
    assert general.parameters == [POINTER, POINTER, 8, 4]
    assert (assuming.binary.warps, general.binary.warps) == (4, 2)
    assert re.search(r"ld\.global\.v4", assuming.ptx)
    assert not re.search(r"ld\.global\.v\d", general.ptx)


def test_alignment_is_promised_for_the_right_arguments(export):
    aligned = [
        ["tt.divisibility = 16" in each for each in re.search(r"tt\.func public .*", ir)[0].split("%")[1:]]
        for ir in (built.compiled.asm["ttir"] for built in export("specialised"))
    ]
    assert aligned == [[True, True, True], [False, True, False, False]]


def test_scalars_take_their_own_widths(export):
    (built,) = export("scalars")
    assert built.parameters == [POINTER, 1, 2, 4, 8, 4, 8, 8]


def test_pointers_to_fp8_unsigned_and_bool(export):
    (built,) = export("rare_types")
    assert built.parameters == [POINTER] * 7
    assert re.search(r"ptr<f8E4M3\w*>.*ptr<f8E5M2>.*ptr<i8>.*ptr<i16>.*ptr<i32>.*ptr<i1>", built.compiled.asm["ttir"])
    assert "arith.sitofp" not in built.compiled.asm["ttir"]


def test_tuples_flatten_depth_first(export):
    (built,) = export("tuples")
    assert built.parameters == [POINTER, POINTER, 4, 4, POINTER]


@pytest.mark.parametrize("name", ["grid", "gluon"])
def test_a_plain_kernel_needs_nothing_more(export, name):
    (built,) = export(name)
    binary = built.binary
    assert built.parameters == [POINTER, POINTER]
    assert (binary.cluster, binary.is_cooperative, binary.starts_early) == ([1, 1, 1], False, False)
    assert not any(binary.scratch_bytes)
    assert ("%ctaid.z" in built.ptx) == (name == "grid")


def test_ptx_is_kept_only_where_newer_gpus_can_run_it(export):
    (ampere,), (hopper,) = export("ampere"), export("grid")
    assert (ampere.binary.ptx, ampere.binary.needs_exact_chip) == (ampere.ptx, False)
    assert (hopper.binary.ptx, hopper.binary.needs_exact_chip) == ("", True)


def test_clusters(export):
    (built,) = export("clusters")
    assert built.binary.cluster == [2, 1, 1]
    assert "%clusterid.x" in built.ptx or "reqnctapercluster 2" in built.ptx


@pytest.mark.parametrize(("name", "flags"), [("cooperative", (True, False)), ("early_start", (False, True))])
def test_launch_flags(export, name, flags):
    (built,) = export(name)
    assert (built.binary.is_cooperative, built.binary.starts_early) == flags


def test_more_shared_memory_than_the_default_48_kb(export):
    (built,) = export("shared_memory")
    assert built.binary.shared_bytes >= 2 * 2 * 128 * 64 * 2


def test_tensor_memory(export):
    (built,) = export("tensor_memory")
    assert built.binary.tensor_memory_columns >= 128
    assert built.binary.needs_exact_chip


def test_warp_specialisation_adds_warps(export):
    (built,) = export("specialised_warps")
    assert built.binary.warps > 4


def swizzled_bytes_in(ir):
    """What the kernel expects of its one tile in shared memory, read apart from the metadata."""
    if named := re.search(r"swizzlingByteWidth = (\d+)", ir):
        return int(named[1])
    phases = int(re.search(r"maxPhase = (\d+)", ir)[1])
    return 0 if phases == 1 else 16 * phases


def test_host_descriptors_match_what_the_kernel_expects(export):
    is_stable = HAS["stable descriptors"]
    types = [BFLOAT16, FLOAT16, FLOAT32, UINT8] if is_stable else [UINT16, UINT16, UINT32, UINT8]
    boxes = [[32, 64], [16, 64], [16, 16], [32, 32]]
    for built, box, element_type in zip(export("tiles"), boxes, types, strict=True):
        (form,) = built.binary.descriptors
        assert built.parameters == [MAP, *([4, 4, 8, 8] if is_stable else []), POINTER, 4]
        assert (form.box, form.element_type, form.fills_with_nan) == (box, element_type, False)
        assert SWIZZLED_BYTES[form.swizzle] == swizzled_bytes_in(built.compiled.asm["ttgir"]) > 0


def test_a_descriptor_of_one_dim(export):
    (built,) = export("line")
    (form,) = built.binary.descriptors
    assert (form.box, form.swizzle) == ([128], 0)
    assert swizzled_bytes_in(built.compiled.asm["ttgir"]) == 0


def test_a_descriptor_of_three_dims_that_pads_with_nan(export):
    (built,) = export("box")
    (form,) = built.binary.descriptors
    assert built.parameters == [MAP, 4, 4, 4, 8, 8, 8, POINTER]
    assert (form.box, form.fills_with_nan) == ([2, 8, 32], True)


@pytest.mark.parametrize(("name", "rank", "nan"), [("tiles_without_tma", 2, False), ("box_without_tma", 3, True)])
def test_with_no_tma_a_descriptor_is_an_address_and_a_layout(export, name, rank, nan):
    (built,) = export(name)
    (form,) = built.binary.descriptors
    flags = [nan] * HAS["NaN padding"] + [False] * HAS["tf32 rounding"]
    assert (form.passing, form.flags) == (DescriptorPassing.Address, flags)
    expanded = [POINTER, *[8] * 2 * rank, *[1] * len(flags), *[4] * rank, *[8] * rank]
    assert built.parameters[: len(expanded) + 1] == [*expanded, POINTER]


def test_descriptors_made_on_the_device_need_scratch_memory(export):
    (built,) = export("device_descriptors")
    assert built.parameters == [POINTER, POINTER, 4, 4]
    assert (built.binary.scratch_bytes[0], built.binary.scratch_alignment) == (2 * MAP, MAP)


@pytest.mark.parametrize("name", ["matmul", "linear"])
def test_the_matmul_uses_tma_and_tensor_cores(export, name):
    descriptor = [MAP, 4, 4, 8, 8] if HAS["stable descriptors"] else [MAP]
    large, small = export(name)
    for built in (large, small):
        assert built.parameters == [*descriptor * 3, 4, 4, 4]
        assert [SWIZZLED_BYTES[form.swizzle] for form in built.binary.descriptors] == [128] * 3
        assert re.search(rf"wgmma\.mma_async\S*\.f32\.{'f16' if name == 'matmul' else 'bf16'}", built.ptx)
        assert "cp.async.bulk.tensor.2d.global" in built.ptx
        assert not re.search(r"\b(ld|st)\.global", built.ptx)
    assert large.binary.shared_bytes > small.binary.shared_bytes


def test_the_kernel_of_the_bmm_override(export):
    for built in export("outer_product"):
        assert built.parameters[:3] == [POINTER] * 3
        assert re.search(r"st\.global\S*\.v4", built.ptx)


def test_export_needs_no_pytorch_and_no_c_compiler(tmp_path):
    program = (
        "import os, sys; sys.modules['torch'] = None; os.environ.update(PATH='', CC='no-compiler');"
        "from flyback.triton import matmul; matmul.declaration(); assert 'triton' not in sys.modules;"
        "from samples import SAMPLES; SAMPLES['grid'].export(sys.argv[1])"
    )
    prefix = f"import sys; sys.path.append({str(Path(__file__).parent)!r});"
    subprocess.run([sys.executable, "-c", prefix + program, tmp_path / "grid.flyback"], check=True)
    assert b"number_programs" in (tmp_path / "grid.flyback").read_bytes()
