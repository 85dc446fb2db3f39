"""What cannot be exported, and Tritons that the adapter does not understand: each error has a name and a cause."""

import collections
import importlib
import re
import sys

import pytest
import sample_kernels as kernels
import triton
from samples import HAS, SAMPLES, doubling_with, skip_without, tile_product, tile_reading

import flyback.triton as ft
from flyback import InputError, ToolchainError, _triton
from flyback._triton import building, metadata
from flyback.triton import matmul


@pytest.fixture
def refused(tmp_path):
    def refused(error, cause, kernel=kernels.double, declaration=None, target="sm_90", name=None):
        path = tmp_path / "refused.flyback"
        with pytest.raises(error, match=re.compile(cause, re.DOTALL)) as caught:
            ft.export(kernel, declaration or doubling_with(), path, target=target)
        assert (name or kernel.__name__) in str(caught.value)
        assert not path.exists()

    return refused


@pytest.fixture
def report(monkeypatch):
    """Makes Triton report other metadata. Each change is a function of the real ones."""
    real_compile = triton.compile

    def report(**changes):
        def compile_and_change(*args, **kwargs):
            compiled = real_compile(*args, **kwargs)
            fields = compiled.metadata._asdict()
            fields.update({key: change(fields.get(key)) for key, change in changes.items()})
            compiled.metadata = collections.namedtuple("Metadata", fields)(**fields)
            return compiled

        monkeypatch.setattr(triton, "compile", compile_and_change)

    return report


def test_a_failed_build_shows_tritons_message(refused):
    out = ft.Tensor("out", [8], written=True)
    variants = [ft.Variant("int32", {"BLOCK": 8})]
    declaration = ft.Declaration(inputs=[out], arguments={"out": out}, grid=[1], variants=variants)
    refused(InputError, "does not compile.*the block is too long", kernels.assert_small, declaration)


@pytest.mark.parametrize(
    ("options", "target", "cause"),
    [
        ({"num_wraps": 4}, "sm_90", "option 'num_wraps', which Triton .* does not have"),
        ({"num_warps": 3}, "sm_90", "num_warps must be a power of 2"),
        ({"num_warps": 64}, "sm_90", "from 1 to 32"),
        ({"num_ctas": 3}, "sm_90", "num_ctas must be a power of 2"),
        ({"num_ctas": 2}, "sm_80", "sm_80 has no clusters"),
        ({"instrumentation_mode": "consan"}, "sm_90", "instrumentation"),
    ],
)
def test_bad_options(refused, options, target, cause):
    refused(InputError, cause, declaration=doubling_with(**options), target=target)


def test_too_much_shared_memory(refused):
    refused(InputError, r"needs \d+ bytes of shared memory", kernels.multiply_tile, tile_product(stages=9))


def test_too_much_tensor_memory(refused, report):
    report(tmem_size=lambda _: 1024)
    refused(InputError, "1024 columns of tensor memory")


def test_an_interpreted_kernel(refused, monkeypatch):
    pytest.importorskip("numpy")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    interpreted = triton.jit(kernels.double.fn)
    monkeypatch.undo()
    refused(InputError, "TRITON_INTERPRET", interpreted, name="double")


def test_a_function_that_is_no_kernel(refused):
    refused(InputError, "needs @triton.jit", kernels.double.fn)


def test_no_triton(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    refused(ToolchainError, "not installed")


LACKS = {
    "tuples": ("tuples", "tuple for 'pair'"),
    "tiles": ("host descriptors", "no host-side descriptors"),
    "tiles_without_tma": ("stable descriptors", "descriptor 'x', which needs a Triton newer"),
    "box": ("NaN padding", "descriptor 'x', which needs a Triton newer"),
    "cooperative": ("cooperative launches", "option 'launch_cooperative_grid'"),
    "early_start": ("PDL", "option 'launch_pdl'"),
}


@pytest.mark.parametrize("name", [name for name, (feature, _) in LACKS.items() if not HAS[feature]])
def test_a_feature_that_this_triton_lacks(refused, name):
    sample = SAMPLES[name]
    refused(InputError, LACKS[name][1], sample.kernel(), sample.declaration, sample.target)


def test_a_gpu_that_this_triton_does_not_know(refused, monkeypatch):
    if HAS["Blackwell"]:
        monkeypatch.setattr(building, "_assembler_targets", lambda: {80, 90})
    refused(InputError, "sm_100, which Triton .* does not know", target="sm_100")


def test_the_matmul_without_descriptors_or_with_another_dtype(monkeypatch, tmp_path):
    with pytest.raises(InputError, match="persistent_matmul takes float16 or bfloat16, not float32"):
        matmul.declaration(dtype="float32")
    if HAS["host descriptors"]:
        monkeypatch.setattr(_triton, "descriptor_api", lambda: None)
    with pytest.raises(InputError, match="persistent_matmul needs host-side TMA descriptors"):
        matmul.export(tmp_path / "matmul.flyback", "sm_90")


def test_a_block_too_narrow_for_tma(refused):
    skip_without("host descriptors")
    refused(InputError, "descriptor 'x'.*last side", kernels.read_tiles, tile_reading({"float16": (16, 4)}))


@pytest.mark.parametrize(
    ("key", "error", "cause"),
    [("is_im2col", InputError, "im2col"), ("interleave", ToolchainError, "not understand.*map with interleave")],
)
def test_another_kind_of_tensor_map(refused, report, key, error, cause):
    skip_without("stable descriptors")
    report(tensordesc_meta=lambda maps: [{**each, key: True} for each in maps])
    refused(error, cause, kernels.read_line, SAMPLES["line"].declaration)


def test_a_kernel_that_needs_a_profiler(refused, report):
    report(profile_scratch_size=lambda _: 256)
    refused(InputError, "profiler")


def pack_metadata_of_a_later_triton(self, metadata):
    return metadata.num_warps, metadata.launch_priority


def test_new_metadata_is_refused_only_if_tritons_launcher_reads_it(refused, report, monkeypatch, tmp_path):
    report(launch_priority=lambda _: 3)
    ft.export(kernels.double, doubling_with(), tmp_path / "accepted.flyback", target="sm_90")

    backend = importlib.import_module("triton.backends.nvidia.compiler").CUDABackend
    with monkeypatch.context() as patch:
        patch.setattr(backend, "pack_metadata", pack_metadata_of_a_later_triton)
        read = metadata._read_by_launcher.__wrapped__()
    monkeypatch.setattr(metadata, "_read_by_launcher", lambda: read)
    refused(ToolchainError, "does not understand Triton.*launch depends on launch_priority=3")


def test_an_unknown_form_of_signature(refused, monkeypatch):
    class ASTSource:
        def __init__(self, fn, specialisation):
            pass

    monkeypatch.setattr(triton.compiler, "ASTSource", ASTSource)
    refused(ToolchainError, r"does not understand Triton.*ASTSource takes \(fn, specialisation\)")


def test_a_private_name_that_has_gone(refused, monkeypatch):
    monkeypatch.delattr(triton.compiler, "make_backend")
    refused(ToolchainError, "does not understand Triton.*make_backend")


@pytest.mark.parametrize(("key", "value"), [("tt.divisibility", 32), ("tt.equal_to", 0)])
def test_a_refactored_attrs_descriptor_with_other_values(refused, monkeypatch, key, value):
    class ASTSource:
        def __init__(self, fn, signature, constants, attrs):
            pass

    class AttrsDescriptor:
        @classmethod
        def from_dict(cls, _):
            descriptor = cls()
            descriptor.property_values = {"tt.divisibility": 16, "tt.equal_to": 1, key: value}
            return descriptor

    monkeypatch.setattr(triton.compiler, "ASTSource", ASTSource)
    backends = importlib.import_module("triton.backends.compiler")
    monkeypatch.setattr(backends, "AttrsDescriptor", AttrsDescriptor, raising=False)
    refused(ToolchainError, f"does not understand Triton.*its {key} is {value}")


def test_the_cubin_shows_up_a_hidden_parameter_too_many(refused, monkeypatch):
    binary_of = building.binary_of

    def with_another_pointer(*args):
        binary = binary_of(*args)
        binary.scratch_bytes = [*binary.scratch_bytes, 0]
        return binary

    monkeypatch.setattr(building, "binary_of", with_another_pointer)
    refused(ToolchainError, r"built with parameters of \[8, 8, 4, 4.*launch would pass \[8, 8, 4, 4, 8")


def test_the_cubin_shows_up_an_integer_of_another_width(refused, monkeypatch):
    real_compile = triton.compile

    def compile_wider(source, **kwargs):
        source.signature["n"] = "i64"
        return real_compile(source, **kwargs)

    monkeypatch.setattr(triton, "compile", compile_wider)
    refused(ToolchainError, r"built with parameters of \[8, 8, 4, 8.*launch would pass \[8, 8, 4, 4")
