"""What each rank of test_distributed.py runs, under torchrun. Its one argument is the device."""

import copy
import json
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import ProfilerActivity, profile

import flyback
from flyback.testing._assert_compiles import counting

DEVICE = sys.argv[1]


def compiled(fn, **settings):
    return torch.compile(fn, backend="flyback", **settings)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 8192), nn.Linear(8192, 32)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def with_ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)  # so that Dynamo splits the graph


def with_fsdp(model, mesh):
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_tensor_parallelism(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def check_training(spread, mesh):
    """Against one process in eager that has every rank's samples."""
    torch.manual_seed(0)
    whole = nn.Sequential(Block(), Block()).to(DEVICE)
    model = copy.deepcopy(whole)
    run = compiled(spread(model, mesh))
    optimizers = [torch.optim.SGD(it.parameters(), lr=0.1, foreach=False) for it in (whole, model)]
    for _ in range(3):
        x = torch.randn(mesh.size(), 6, 32, device=DEVICE)
        whole(x).square().mean().backward()
        with counting() as counts:
            run(x if spread is with_tensor_parallelism else x[mesh.get_rank()]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    trained = [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]
    torch.testing.assert_close(trained, list(whole.parameters()), rtol=1e-4, atol=1e-5)
    assert counts.kernel_launches >= 4, counts
    assert counts.fallback_calls == 0, counts


def check_overlap(mesh):
    def fn(x, y, w):
        total = collectives.wait_tensor(collectives.all_reduce(x.sin(), "sum", mesh))
        gathered = collectives.wait_tensor(collectives.all_gather_tensor(y, 0, mesh))
        other = (w @ w).cos()
        y[0] = 7  # what the gather reads
        return total * other.sum(), gathered + 1

    x, y, w = (torch.randn(8, 8, device=DEVICE) + mesh.get_rank() for _ in range(3))
    run, expected = compiled(fn, options={"fallback": "error"}), fn(x, y.clone(), w)
    torch.testing.assert_close(run(x, y.clone(), w), expected)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        run(x, y, w)
    names = [event.name for event in sorted(trace.events(), key=lambda event: event.time_range.start)]
    steps = [name.rpartition("::")[2] for name in names if name.startswith(("_c10d_functional", "flyback_matmul"))]
    between = ["flyback_matmul"] if DEVICE == "cpu" else []
    assert steps[: steps.index("wait_tensor")] == ["all_reduce", "all_gather_into_tensor", *between], steps
    assert all(call.library == "torch.distributed" for call in flyback.explain(fn, x, y, w).library_calls[:2])


def check_wait_whose_result_is_unused(mesh):
    name = mesh.get_group().group_name

    def fn(x):
        total = torch.ops._c10d_functional.all_reduce(x + 1, "sum", name)
        torch.ops._c10d_functional.wait_tensor(total)
        return total * 2

    x = torch.randn(2**20, device=DEVICE) + mesh.get_rank()
    torch.testing.assert_close(compiled(fn)(x), fn(x))


def main():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for spread in with_ddp, with_fsdp, with_tensor_parallelism:
        torch.compiler.reset()
        check_training(spread, mesh)
    check_overlap(mesh)
    check_wait_whose_result_is_unused(mesh)
    sys.stdout.write(json.dumps(flyback.stats()) + "\n")
    dist.destroy_process_group()


main()
