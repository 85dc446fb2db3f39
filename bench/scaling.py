"""Times flyback's own passes on generated graphs of 1,000 and 10,000 ATen nodes."""

import argparse
import importlib
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import isolation
import tables
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

_WIDTH = 64

# Takes an input and one weight for each repeated unit.
Program = Callable[[Tensor, list[Tensor]], list[Tensor]]


def _layers(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    for weight in weights:
        h = F.layer_norm(x, (_WIDTH,), weight[0], weight[1])
        q, k, v = (F.linear(h, weight, weight[i]).view(-1, 4, _WIDTH // 4).transpose(0, 1) for i in range(3))
        attended = (q @ k.transpose(1, 2) * 0.25).softmax(-1) @ v
        x = x + F.linear(attended.transpose(0, 1).reshape(-1, _WIDTH), weight)
        x = x + F.gelu(F.layer_norm(x, (_WIDTH,)) @ weight) @ weight.t()
    return [x]


def _chain(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    for _ in weights:
        x = (x * weights[0] + 0.5).relu() - x
    return [x]


def _branches(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [((x + weight).tanh() * weight - 1).sum(-1) for weight in weights]


_PROGRAMS: dict[str, Program] = {"layers": _layers, "chain": _chain, "branches": _branches}


def _trace(program: Program, units: int, device: str) -> GraphModule:
    inputs = [torch.empty(_WIDTH, _WIDTH, device=device) for _ in range(units + 1)]
    graph: GraphModule = make_fx(lambda *xs: tuple(program(xs[0], list(xs[1:]))), tracing_mode="fake")(*inputs)
    for node in graph.graph.find_nodes(op="placeholder"):
        if not node.users:
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


def _aten_nodes(graph: GraphModule) -> int:
    return sum(str(node.target).startswith("aten.") for node in graph.graph.nodes)


def _timings(graph: GraphModule) -> dict[str, float]:
    compile_graph = importlib.import_module("flyback._compile").compile_graph
    options = importlib.import_module("flyback._options").Options()
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    return dict(compile_graph(graph, inputs, options).timings)


def _measure(program: Program, sizes: list[int], device: str, repeats: int) -> list[dict[str, Any]]:
    unit = _trace(program, 1, device)
    passes = _timings(unit).keys()  # this also pays the process's one-time costs
    graphs = [_trace(program, max(1, round(size / _aten_nodes(unit))), device) for size in sizes]
    rounds = [[_timings(graph) for graph in graphs] for _ in range(repeats)]
    measured = []
    for graph, runs in zip(graphs, zip(*rounds, strict=True), strict=True):
        if skipped := {name for run in runs for name in passes - run.keys() - {"build"}}:
            raise SystemExit(f"a compile skipped {sorted(skipped)}, so a cache may have answered it")
        measured.append(
            {
                "nodes": _aten_nodes(graph),
                "own_s": _median_without(runs, {"build"}),
                "own_without_import_s": _median_without(runs, {"build", "import"}),
                "passes_s": {name: statistics.median(run.get(name, 0) for run in runs) for name in runs[0]},
            }
        )
    return measured


def _median_without(runs: tuple[dict[str, float], ...], left_out: set[str]) -> float:
    return statistics.median(sum(seconds for name, seconds in run.items() if name not in left_out) for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", choices=list(_PROGRAMS), default=list(_PROGRAMS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--sizes", nargs=2, type=int, default=[1000, 10000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE")
    given = parser.parse_args()
    if given.repeats < 1:
        parser.error("--repeats must be at least 1")

    graphs = {}
    with tempfile.TemporaryDirectory(prefix="flyback-bench-") as scratch:
        isolation.keep_caches_in(Path(scratch))
        for name in given.graphs:
            small, large = graphs[name] = _measure(_PROGRAMS[name], given.sizes, given.device, given.repeats)
            changes = (
                f"{p} {small['passes_s'].get(p, 0) * 1e3:.1f} > {s * 1e3:.1f}" for p, s in large["passes_s"].items()
            )
            print(f"{name}, ms: {', '.join(changes)}", flush=True)
            if given.json:
                given.json.parent.mkdir(parents=True, exist_ok=True)
                given.json.write_text(json.dumps({"device": given.device, "graphs": graphs}, indent=1) + "\n")
    print(tables.scaling(graphs))


if __name__ == "__main__":
    main()
