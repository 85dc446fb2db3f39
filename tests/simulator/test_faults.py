"""The simulator catches what it is meant to, in small kernels and in a template with a part taken out."""

import struct

import pytest
import torch
from ptx_simulator import Buffer, KernelFault, Shape, compile_to_ptx, launch, tensor_map
from simulated import check, randn

from flyback import _core

# Each runs as one cluster of two blocks of 64 threads. `in` and `out` have 64 floats, and `map` has one box of `in`.
SIGNATURE = "(const float* in, float* out, const __grid_constant__ fb::TensorMap map)"
PRELUDE = """
  extern __shared__ __align__(1024) float shared[];
  const int t = threadIdx.x;
  const fb::u32 tile = fb::shared_address(shared);
  const fb::Barrier barrier{tile + 256};
  if (t == 0) barrier.start(1);
  fb::publish_barriers<2>();
"""
LOAD = "if (t == 0) barrier.arrive_expecting(256), fb::load_box(tile, &map, {0, 0}, barrier);"

FAULTS = {
    "read_past_the_end": ("out[t] = in[t + 1];", r"outside the launch's buffers: at byte 256.*\n.*thread 63, PTX line"),
    "write_to_an_input": ("const_cast<float*>(in)[t] = 1;", "not marked as written"),
    "misaligned_vector": ("*reinterpret_cast<fb::Chunk*>(out + 1) = {};", "16 bytes to global memory is misaligned"),
    "shared_out_of_range": ("shared[t + 3] = 1;", "shared memory is out of range: at byte 264 of 264"),
    "block_that_has_exited": (
        'if (blockIdx.x == 1) return; asm volatile("barrier.cluster.arrive; barrier.cluster.wait;");'
        "barrier.arrive_in_block(1);",
        "rank 1, which has exited",
    ),
    "wait_for_nothing": ("barrier.wait(0);", r"(?s)deadlock.*phase 0, and lacks 1 arrivals"),
    "too_few_bytes": (LOAD.replace("256", "272") + "barrier.wait(0);", r"(?s)deadlock.*0 arrivals and 16 bytes"),
    "barrier_half_reached": ("fb::meet(1 + t / 32, 64);", r"(?s)deadlock.*thread 0.*bar.sync"),
    "too_many_arrivals": ("barrier.arrive_expecting(16);", "more arrivals"),
    "barrier_not_started": ("fb::Barrier{tile}.arrive();", "before mbarrier.init"),
    "exit_before_the_copy": ("__syncthreads();" + LOAD, "a copy still to land"),
    "trap": ("if (t == 5) __trap();", r"trapped\n.*thread 5,"),
    "unknown_instruction": ('asm volatile("pmevent 1;");', r"does not have this instruction\n.*pmevent"),
}

# Each reverses `in`, unless the second part is left out.
ORDERINGS = {
    "threads": ("shared[t] = in[t];", "__syncthreads();"),
    "box": (LOAD, "barrier.wait(0);"),
    "small_copies": (
        "if (t < 16) fb::start_copy(reinterpret_cast<fb::Chunk*>(shared) + t, in + 4 * t, true);"
        "fb::end_copy_group(); __syncthreads();",
        "fb::await_copy_groups<0>(); __syncthreads();",
    ),
}


@pytest.fixture(scope="module")
def run():
    bodies = {name: body for name, (body, _) in FAULTS.items()}
    for name, (fill, wait) in ORDERINGS.items():
        reverse = "const float last = shared[63 - t];" + wait + "out[t] = last;"
        bodies |= {name: fill + wait + reverse, f"{name}_too_soon": fill + reverse}
    kernels = (f'extern "C" __global__ void run_{name}{SIGNATURE} {{{PRELUDE}{it}}}\n' for name, it in bodies.items())
    ptx = compile_to_ptx('#include "flyback/tma.cuh"\n' + "".join(kernels))

    def run(name, seed=0, starts_early=False):
        given, out = torch.arange(64.0), torch.zeros(64)
        arguments = [struct.pack("<Q", it.data_ptr()) for it in (given, out)]
        arguments.append(tensor_map(given.data_ptr(), 4, [1, 1, 1, 64], [256] * 3, [1, 1, 1, 64], 16))
        buffers = [Buffer(given.data_ptr(), 256, False), Buffer(out.data_ptr(), 256, True)]
        launch(ptx, f"run_{name}", Shape((2, 1, 1), (2, 1, 1), 64, 264, starts_early), arguments, buffers, seed)
        return out

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(run, name):
    with pytest.raises(KernelFault, match=FAULTS[name][1]):
        for seed in range(8):
            run(name, seed)


@pytest.mark.parametrize("name", ORDERINGS)
def test_a_missing_wait_gives_wrong_values(run, name):
    is_right = lambda name: [torch.equal(run(name, seed), torch.arange(64.0).flip(0)) for seed in range(8)]
    assert all(is_right(name))
    assert not all(is_right(f"{name}_too_soon"))


def test_a_kernel_that_starts_early_must_wait_for_the_one_ahead(run):
    with pytest.raises(KernelFault, match=r"before griddepcontrol\.wait"):
        run("threads", starts_early=True)


@pytest.mark.parametrize(
    ("change", "need"),
    [
        ({"base": 8}, "aligned"),
        ({"sizes": [0, 64]}, "sizes from 1"),
        ({"byte_strides": [136]}, "multiples of 16"),
        ({"box": [512, 64]}, "from 1 to 256"),
        ({"box": [8, 128]}, "as long as its swizzle"),
    ],
)
def test_a_bad_tensor_map_is_refused(change, need):
    good = {"base": 0, "element_bytes": 2, "sizes": [8, 64], "byte_strides": [128], "box": [8, 64], "swizzle_span": 128}
    with pytest.raises(KernelFault, match=need):
        tensor_map(**good | change)


@pytest.mark.parametrize(
    ("header", "old", "new", "message"),
    [
        ("tma", "fence.proxy.async.shared::cta;", "", "no fence.proxy.async"),
        ("tma", "cp.async.bulk.wait_group.read 0;", "cp.async.bulk.wait_group.read 1;", "TMA store"),
        ("wgmma", '"n"(kLatest)', '"n"(1)', "sum is used before its wait"),
        ("matmul", "await_products<1>()", "await_products<2>()", "changed while a wgmma was reading"),
    ],
)
def test_a_template_with_a_part_taken_out(header, old, new, message):
    name = f"flyback/{header}.cuh"
    text = _core.kernel_headers(_core.Device.Cuda)[name]
    assert old in text
    with pytest.raises(KernelFault, match=message):
        arguments = randn((4, 64, 896), (4, 896, 64))
        check(torch.bmm, arguments, seeds=8, most_clusters=1, headers={name: text.replace(old, new)})
