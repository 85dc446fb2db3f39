"""Every use of a private PyTorch name, so that a new release breaks one file at most."""

import contextlib
import dataclasses
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple, cast

import sympy  # type: ignore[import-untyped]
import torch
from torch import _sym_sqrt as sym_sqrt  # type: ignore[attr-defined]
from torch._decomp import get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import eval_frame, pgo
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.exc import TensorifyScalarRestartAnalysis as RestartWithConstantFloats
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState
from torch._functorch import partitioners
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.descriptors import BufferAOTInput, ParamAOTInput, PlainAOTInput, PlainAOTOutput
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._functorch._aot_autograd.runtime_wrappers import CachedAutogradLazyBackwardCompileInfo
from torch._functorch.aot_autograd import AOT_COUNTER
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops import triton_kernel_wrap
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket, _higher_order_ops
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.backends import opt_einsum
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts, ShapeEnv, statically_known_true
from torch.fx.node import _side_effectful_functions
from torch.utils import _pytree as pytree
from torch.utils import _triton as triton_support
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import FloorDiv, PythonMod

from flyback._core import CompiledGraph, InputError

__all__ = [
    "FloorDiv",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "PythonMod",
    "RestartWithConstantFloats",
    "get_decompositions",
    "pytree",
    "suggest_memory_format",
    "sym_sqrt",
    "upsample_compute_output_size",
]

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]

to_copy = torch.ops.aten._to_copy.default
unsafe_view = torch.ops.aten._unsafe_view.default
log_softmax = torch.ops.aten._log_softmax.default

# The ops that FX keeps when nothing uses their results.
kept_when_unused: set[Any] = _side_effectful_functions
# A key of the output node's metadata: see AtenGraph::views_of_inputs.
VIEWS_OF_INPUTS = "flyback_views_of_inputs"
VERSIONED_INPUTS = "flyback_versioned_inputs"  # likewise
IS_BACKWARD = "flyback_is_backward"  # likewise
# A key of the metadata of a node that calls a Triton kernel: see eager_storages.
_EAGER_STORAGES = "flyback_eager_storages"

# The calls that stand for a `with` block in Dynamo's graphs.
MODE_ENTRIES = {"_enter_autocast": "torch.autocast", "_enter_inference_mode": "torch.inference_mode"}
MODE_EXITS = {"_exit_autocast", "_exit_inference_mode"}


def through_aot_autograd(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    compiler: Compiler,
    decompositions: dict[Any, Any],
    partition: Callable[..., Any],
) -> Callable[..., Any]:
    """Turn Dynamo's graph into functional ATen graphs, and hand each to `compiler`."""
    direct: list[CompiledGraph] = []
    held = held_tensors(gm)
    examples = list(example_inputs)  # only for now, since PyTorch 2.11 keeps the compilers as long as the graph

    def compile_forward(aten: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        aten.graph.output_node().meta[VIEWS_OF_INPUTS] = _views_of_inputs(aten)
        return compiler(aten, inputs)

    def compile_backward(aten: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        aten.graph.output_node().meta[IS_BACKWARD] = True
        return compiler(aten, inputs)

    def compile_for_inference(aten: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if is_direct := _needs_no_wrappers(aten, held, examples):
            aten.graph.output_node().meta[VERSIONED_INPUTS] = _versioned_inputs()
        compiled = compile_forward(aten, inputs)
        if isinstance(compiled, CompiledGraph) and is_direct:
            direct.append(compiled)
        return compiled

    trace_and_compile = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=compile_backward,
        inference_compiler=compile_for_inference,
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    # flyback finds out on each call whether a saved tensor may be written over. PyTorch's way forbids retain_graph.
    with _replaced(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []):
        wrapped = trace_and_compile(gm, example_inputs)
    examples.clear()
    return functools.partial(direct[0].call_unboxed, *held) if direct else wrapped


def held_tensors(gm: GraphModule) -> list[torch.Tensor]:
    """Those that AOTAutograd passes ahead of the caller's inputs, such as an optimizer's state."""
    named = [*gm.named_parameters(remove_duplicate=False), *gm.named_buffers(remove_duplicate=False)]
    return [tensor for _, tensor in named]


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    """For use under Dynamo's compile lock."""
    usual = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, usual)


def _forward_metadata() -> Any:
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def _views_of_inputs(aten: GraphModule) -> dict[int, int]:
    """By position in a forward graph, the outputs that AOTAutograd will remake as views of an input, and that input."""
    meta = _forward_metadata()
    if meta is None or not meta.num_outputs_aliased_to_inputs:
        return {}
    described = [node.meta.get("desc") for node in aten.graph.find_nodes(op="placeholder")]
    if any(type(desc).__name__.startswith("Subclass") for desc in described):  # the positions below would be off
        return {}
    tokens = len(meta.tokens)
    return {
        tokens + meta.num_mutated_inp_runtime_indices + index: tokens + output.base_idx
        for index, output in enumerate(meta.output_info)
        if output.output_type.name in ("alias_of_input", "is_input")
    }


def _versioned_inputs() -> list[int]:
    return list(_forward_metadata().mutated_graph_handled_indices_seen_by_autograd)


def _needs_no_wrappers(aten: GraphModule, held: Sequence[torch.Tensor], given: Sequence[Any]) -> bool:
    """Whether AOTAutograd's per-call Python, which costs more than a small plan does, would only raise versions."""
    meta = _forward_metadata()
    if meta is None or any(isinstance(value, (list, tuple, dict)) for value in given):
        return False
    inputs = [*held, *given]
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    placeholders = [node.meta.get("desc") for node in aten.graph.find_nodes(op="placeholder")]
    outputs = aten.graph.output_node().meta.get("desc")
    return (
        len(placeholders) == len(inputs)
        and all(isinstance(desc, (ParamAOTInput, BufferAOTInput)) for desc in placeholders[: len(held)])
        and placeholders[len(held) :] == [PlainAOTInput(index) for index in range(len(given))]
        and list(outputs or ()) == [PlainAOTOutput(index) for index in range(meta.num_outputs)]
        and all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not (meta.num_mutated_inp_runtime_indices or any(inputs[k].is_inference() for k in _versioned_inputs()))
        and not (meta.num_outputs_aliased or meta.num_unsafe_view_outputs or meta.dynamic_outputs)
        and meta.grad_enabled_mutation is None
    )


def is_backward(node: Node) -> bool:
    """Of a node of the joint graph."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def as_backward(beside: Node) -> dict[str, Any]:
    """The metadata that puts a new node in the pass of `beside`."""
    return {key: beside.meta[key] for key in ("partitioner_tag", "stack_trace") if key in beside.meta}


def partitioner_told(
    views: Iterable[str], recomputed: Iterable[str], fused: Iterable[str]
) -> contextlib.AbstractContextManager[None]:
    """Adds ATen ops to its lists, of which each takes in the one before."""
    usual = partitioners.get_default_op_list

    def extended() -> Any:
        lists, ops = usual(), []
        for names, known in (views, lists.view_ops), (recomputed, lists.recomputable_ops), (fused, lists.fusible_ops):
            ops += [getattr(torch.ops.aten, name) for name in names]
            known.update(ops)
        return lists

    return _replaced(partitioners, "get_default_op_list", extended)


def replace_outputs(gm: GraphModule, places: slice, nodes: list[Node]) -> None:
    if places.start == places.stop and not nodes:
        return
    output = gm.graph.output_node()
    values = pytree.arg_tree_leaves(*output.args)
    values[places] = nodes
    output.args = (tuple(values),)
    if "desc" in output.meta:  # which is lost if a checkpoint draws random numbers
        descriptions = pytree.arg_tree_leaves(output.meta["desc"])
        descriptions[places] = [None] * len(nodes)
        output.meta["desc"] = descriptions
    gm.recompile()


def backward_compiled_at_once() -> contextlib.AbstractContextManager[Any]:
    return cast(Any, torch._functorch.config).patch(force_non_lazy_backward_lowering=True)  # type: ignore[no-any-return]


def min_cut_partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    for node in filter(calls_user_kernel, joint.graph.nodes):
        node.meta[_EAGER_STORAGES] = eager_storages(node)
    # Or each draw in a checkpoint would get a generator of its own on a GPU, and other numbers than in eager.
    with cast(Any, torch._functorch.config).patch(graphsafe_rng_functionalization=False):
        return partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)


def calls_user_kernel(node: Node) -> bool:
    """Whether it runs a Triton kernel on clones of what that writes, and gives those by name."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "triton_kernel_wrapper_functional"


def calls_user_kernel_in_place(node: Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "triton_kernel_wrapper_mutation"


def user_kernel_of(node: Node) -> Any:
    return triton_kernel_wrap.kernel_side_table.get_kernel(cast(int, node.kwargs["kernel_idx"]))


def constants_of_user_kernel(node: Node) -> dict[str, Any]:
    return triton_kernel_wrap.kernel_side_table.get_constant_args(cast(int, node.kwargs["constant_args_idx"]))


def written_by_user_kernel(arguments: dict[str, Any], call: dict[str, Any]) -> list[str]:
    """`call` has the node's other keyword arguments."""
    traced = pytree.tree_map_only(torch.Tensor, from_fun, arguments)
    return triton_kernel_wrap.get_mutated_tensors(
        call["kernel_idx"], call["constant_args_idx"], traced, call["tma_descriptor_metadata"]
    )


def eager_storages(node: Node) -> dict[str, int]:
    """Numbers a Triton kernel's tensors by their storage, as it was before the partitioner merged equal nodes."""
    if _EAGER_STORAGES in node.meta:
        return cast(dict[str, int], node.meta[_EAGER_STORAGES])
    traced: Any = torch.fx.map_arg(node.kwargs["kwargs"], lambda it: it.meta.get("val"))
    keys = {name: storage_key(value) for name, value in traced.items() if isinstance(value, torch.Tensor)}
    return {name: list(keys.values()).index(key) for name, key in keys.items()}


@contextlib.contextmanager
def triton_taken_as_usable(descriptor_api: str | None) -> Iterator[None]:
    """Dynamo knows Triton's kernels and descriptors only where there is a GPU to run them."""
    answers = {
        "has_triton": True,
        "has_triton_tensor_descriptor_host_tma": descriptor_api == "stable",
        "has_triton_experimental_host_tma": descriptor_api == "experimental",
    }
    usual = {name: getattr(triton_support, name) for name in answers}

    def answer(name: str, *args: Any, **kwargs: Any) -> Any:
        return answers[name] if answers else usual[name](*args, **kwargs)

    vars(triton_support).update({name: functools.partial(answer, name) for name in answers})
    try:
        yield
    finally:
        vars(triton_support).update(usual)
        answers.clear()  # a module that was imported meanwhile keeps the functions that it found


def mark_boxed(function: Any) -> None:
    """Ask to be called with one list. It must be on the instance: PyTorch's wrappers copy `__dict__`."""
    function._boxed_call = True


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def c_function_of(op: OpOverload) -> Callable[..., Any]:
    return op._op


@contextlib.contextmanager
def switched(switch: ContextVar[bool], value: bool) -> Iterator[None]:
    """Set, for a scope, the variable that says whether a diverted op applies."""
    token = switch.set(value)
    try:
        yield
    finally:
        switch.reset(token)


def divert_decomposition(op: OpOverload, applies: Callable[[], bool], kernel: Callable[..., Any]) -> None:
    """While `applies()`, call `kernel` where the Python dispatcher would decompose `op` ahead of autograd.

    It may return NotImplemented to have the op decomposed after all.
    """

    def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs) if applies() else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    for key in (torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd):
        if key in op.py_kernels:
            op.py_kernels[key] = functools.partial(choose, op.py_kernels[key])
    op._dispatch_cache.clear()


def divert_call(op: OpOverload, applies: Callable[[], bool], kernel: Callable[..., Any]) -> None:
    """While `applies()`, trace `kernel` in place of `op`, even within a composite op, ahead of functionalisation.

    It may return NotImplemented to go on as usual.
    """
    key = torch.DispatchKey.PythonTLSSnapshot  # unlike autograd's keys, it is there in inference mode

    def choose(*args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs) if applies() else NotImplemented
        return op._op_dk(key, *args, **kwargs) if result is NotImplemented else result

    op.py_kernels[key] = choose
    op._dispatch_cache.clear()


def outside_tracing() -> contextlib.AbstractContextManager[Any]:
    """Ops within it run on real tensors, and are not recorded."""
    return cast(contextlib.AbstractContextManager[Any], _disable_current_modes())  # type: ignore[no-untyped-call]


def call_autograd_kernel(op: OpOverload, *args: Any) -> Any:
    """Go on as the dispatcher would with no Python kernel. NotImplemented if the call is already past autograd."""
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.AutogradFunctionality):
        return NotImplemented
    return op._op_dk(torch.DispatchKey.Autograd, *args)


def add_missing_meta(op: OpOverload, meta: Callable[..., Any]) -> None:
    """Let an op be traced with symbolic sizes, which its shape function in C++ refuses."""

    def choose(*args: Any) -> Any:
        sizes = [size for arg in pytree.tree_leaves(args) for size in getattr(arg, "shape", [arg])]
        is_symbolic = any(isinstance(size, torch.SymInt) for size in sizes)
        return meta(*args) if is_symbolic else op._op_dk(torch.DispatchKey.Meta, *args)

    if torch.DispatchKey.Meta not in op.py_kernels:
        op.py_impl(torch.DispatchKey.Meta)(choose)


@contextlib.contextmanager
def fake_results_corrected(corrections: dict[OpOverload, Callable[..., Any]]) -> Iterator[None]:
    """Trace each op with its correction, which takes the usual way and then the op's arguments.

    The change is process-wide, so this is for use under Dynamo's compile lock.
    """
    table = fake_impls.op_implementations_dict
    usual = {op: table[op] for op in corrections}

    def corrected(mode: Any, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        return corrections[op](functools.partial(usual[op], mode, op), *args, **kwargs)

    table.update(dict.fromkeys(corrections, corrected))
    try:
        yield
    finally:
        table.update(usual)


def check(condition: bool, message: Callable[[], str]) -> None:
    """Raise a RuntimeError unless it holds. A condition that depends on data is left to run time."""
    torch._check(condition, message)


def convolutions_may_use_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def fills_its_storage(traced: torch.Tensor) -> bool:
    return statically_known_true(traced.untyped_storage().nbytes() == traced.numel() * traced.element_size())


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def fake_mode_of(traced: Any) -> Any:
    """The mode that made some traced values."""
    return detect_fake_mode(traced) or FakeTensorMode(shape_env=ShapeEnv())


def guards_of(mode: Any) -> list[sympy.Basic]:
    return [mode.shape_env.replace(guard.expr) for guard in mode.shape_env.guards] if mode.shape_env else []


def guards_code(program: torch.export.ExportedProgram) -> list[str]:
    return program._guards_code


def run_traced(gm: GraphModule, inputs: Sequence[Any]) -> Any:
    """While tracing: run a graph so that its source lines, and the names of its data-dependent sizes, carry over."""
    fake_mode_of(inputs).epoch += 1  # or it would remember the sizes that data gave in an earlier trace
    with torch.fx.traceback.preserve_node_meta():
        return PropagateUnbackedSymInts(gm).run(*inputs)


def functionalised(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with no op that writes to a tensor."""
    return dispatch_functionalize(fn, FunctionalTensorMode(_allow_token_discovery=True))


def trace(fn: Callable[..., Any], inputs: Sequence[Any], decompositions: dict[Any, Any]) -> GraphModule:
    """Under a fake mode: the ATen ops that `fn` comes to."""
    from torch.export._trace import _ignore_backend_decomps

    # Choosing among oneDNN, NNPACK and cuDNN would put limits on a convolution's sizes.
    with enable_python_dispatcher(), _ignore_backend_decomps():
        traced: GraphModule = make_fx(fn, decompositions)(*inputs)
    return traced


def device_of(tensor: torch.Tensor) -> torch.device:
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def memory_holds_values(tensor: torch.Tensor) -> bool:
    """False where PyTorch has put off a conjugation or negation, or keeps no memory for a tensor of zeros."""
    return not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())


def is_known_contiguous(tensor: torch.Tensor) -> bool:
    """Raises no error where sizes depend on data."""
    return is_contiguous_or_false(tensor)


def real_constant(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, FakeTensor):
        return tensor
    if tensor.constant is None:
        raise InputError(f"the graph's constant {name!r} is a fake tensor, so it has no values to run with")
    return tensor.constant


def infer_value(node: Node) -> Any:
    """The fake result of a node that a pass added without one."""
    args, kwargs = torch.fx.map_arg(
        (node.args, node.kwargs), lambda arg: attribute_of(arg) if "val" not in arg.meta else arg.meta["val"]
    )
    assert callable(node.target)
    with detect_fake_mode((args, kwargs)) or contextlib.nullcontext():
        return node.target(*args, **kwargs)


def attribute_of(node: Node) -> Any:
    """What a get_attr node names."""
    found: Any = node.graph.owning_module
    for name in str(node.target).split("."):
        found = getattr(found, name)
    return found


def takes_token(node: Node) -> bool:
    """Whether the node's first argument and first result are tokens, which only order side effects."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "with_effects"


def is_token(placeholder: Node) -> bool:
    """A token is traced as a tensor but may arrive as None."""
    return type(placeholder.meta.get("desc")).__name__.endswith("TokenAOTInput") or any(
        takes_token(user) and user.args[0] is placeholder for user in placeholder.users
    )


def traced_expression(value: torch.SymInt) -> sympy.Expr:
    """A cheap key for a symbolic integer."""
    return value.node._expr


def current_expression(value: torch.SymInt | torch.SymBool) -> sympy.Expr:
    """With the equalities that tracing has found since the value was made, renamed symbols among them."""
    return value.node.expr


def shape_env_of(value: torch.SymInt) -> Any:
    return value.node.shape_env


def symbol_range(shape_env: Any, symbol: sympy.Symbol) -> tuple[int | None, int | None]:
    bounds = shape_env.var_to_range.get(symbol)
    if bounds is None:
        return None, None
    low, high = (int(end) if end.is_Integer and abs(end) < 2**62 else None for end in (bounds.lower, bounds.upper))
    return low, high


def traced_value(shape_env: Any, expression: sympy.Expr) -> int | None:
    """What the expression came to when it was traced, or None if it depends on data."""
    value = expression.xreplace(shape_env.backed_var_to_val)
    return int(value) if sympy.sympify(value).is_Integer else None


def as_traced(value: Any) -> Any:
    """For a symbolic integer, its traced_value. Anything else is left as it is."""
    return traced_value(shape_env_of(value), current_expression(value)) if isinstance(value, torch.SymInt) else value


def backend_named(name: str) -> Compiler:
    try:
        return cast(Compiler, torch._dynamo.lookup_backend(name))
    except torch._dynamo.exc.InvalidBackend:
        raise InputError(f"no backend is named {name!r}; there are {torch.compiler.list_backends(())}") from None


def error_of_backend(error: Exception) -> Exception | None:
    """What a backend or its code raised, without Dynamo's wrapper. None if Dynamo itself gave up."""
    if isinstance(error, BackendCompilerFailed):
        return error.inner_exception
    return None if isinstance(error, torch._dynamo.exc.TorchDynamoException) else error


def original_callable(function: Callable[..., Any]) -> Callable[..., Any]:
    """What torch.compile wrapped, if it did."""
    return function._orig_mod if isinstance(function, eval_frame.OptimizedModule) else eval_frame.innermost_fn(function)


def run_with_private_compile(function: Callable[[], Any], backend: Compiler) -> None:
    """Compile and run `function`, leaving Dynamo's caches and its memory of past sizes as they were.

    The backend's own error is raised, not Dynamo's wrapper of it.
    """
    compiled_code: set[CodeType] = set()

    def noting_backend(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        code = InstructionTranslator.current_tx().f_code
        if not eval_frame._debug_get_cache_entry_list(code):
            compiled_code.add(code)
        return backend(gm, example_inputs)

    # Older releases count every backend's entries towards a function's recompile limit.
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    isolation: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    limits = torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit)
    try:
        with _no_memory_of_sizes(), limits:
            torch.compile(function, backend=noting_backend, dynamic=False, **isolation)()
    except BackendCompilerFailed as error:
        raise error.inner_exception from None
    finally:
        for code in compiled_code:
            eval_frame.reset_code(code)


@contextlib.contextmanager
def _no_memory_of_sizes() -> Iterator[None]:
    """Dynamo makes a size dynamic once it has seen two values, whichever backend was in use."""
    remembered = pgo._CODE_STATE
    pgo._CODE_STATE = defaultdict(pgo.CodeState)
    try:
        yield
    finally:
        pgo._CODE_STATE = remembered


def autocast_disabled() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def dispatch_keys_of(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def types_of_one_process() -> list[type]:
    operators = [type(op) for op in _higher_order_ops.values()]
    return [FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Generator, *operators]


def what_else_steers_tracing() -> str | None:
    """Names something in force that would run the user's code, or take another path, while AOTAutograd traces."""
    context, config = TracingContext.try_get(), torch._functorch.config
    if context is None or context.fake_mode is None or context.fake_mode.shape_env is None:
        return "the graph is not Dynamo's"
    modes = [mode for mode in torch.overrides._get_current_function_mode_stack() if type(mode) is not DeviceContext]
    tracing_keys = ("Autograd", "Autocast", "Composite", "Functionalize", "ADInplaceOrView")
    found = {
        "a mode is active": modes or torch._C._len_torch_dispatch_stack(),
        "a functorch transform is active": torch._C._are_functorch_transforms_active(),
        "forward-mode differentiation is active": torch.autograd.forward_ad._current_level >= 0,
        "saved tensors have hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "compiled autograd is running": torch._dynamo.compiled_autograd.in_compiled_autograd_region,
        "DistributedDataParallel has split the graph": context.fakify_first_call or context.ddp_optimizer_ctx,
        "an ATen op has a kernel in Python": any(
            name.startswith("aten/") and name.rpartition("/")[2].startswith(tracing_keys)
            for name in torch.library._impls
        ),
        "AOTAutograd adds wrappers of its own": config.debug_assert or config.functionalize_rng_ops,
        "AOTAutograd's settings hold a function": any(map(callable, config.get_config_copy().values())),
    }
    return next((reason for reason, holds in found.items() if holds), None)


def tracing_settings(gpus: Sequence[int]) -> list[Any]:
    """The state of the process that tracing reads, as values with a stable repr."""
    backends, c = torch.backends, torch._C
    flags = "flash_sdp mem_efficient_sdp math_sdp cudnn_sdp overrideable_sdp cudnn mkldnn nnpack"
    dynamo: Any = torch._dynamo.config
    in_use = [name for name, entry in dynamo._config.items() if not getattr(entry, "deprecated", False)]
    dynamo_settings = [(name, getattr(dynamo, name)) for name in in_use]
    if torch.cuda.is_initialized():
        gpus = [*gpus, torch.cuda.current_device()]
    return [
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")],
        (torch.is_autocast_cache_enabled(), c._is_any_autocast_enabled(), c._is_view_replay_enabled()),
        (c._dispatch_tls_local_include_set().raw_repr(), c._dispatch_tls_local_exclude_set().raw_repr()),
        (torch.get_default_dtype(), c._get_default_device()),
        [getattr(mode, "device", None) for mode in torch.overrides._get_current_function_mode_stack()],
        (torch.get_deterministic_debug_mode(), c._get_deterministic_fill_uninitialized_memory()),
        [getattr(c, f"_get_{flag}_enabled")() for flag in flags.split()],
        (c._get_sdp_priority_order(), c._get_math_sdp_allow_fp16_bf16_reduction(), backends.mha.get_fastpath_enabled()),
        (backends.cudnn.benchmark, backends.cudnn.deterministic, c._get_mkldnn_deterministic()),
        [c._get_fp32_precision_getter("mkldnn", op) for op in ("matmul", "conv", "rnn")],
        (opt_einsum.is_available(), opt_einsum.enabled, opt_einsum.strategy),
        (torch.get_num_threads(), backends.cpu.get_cpu_capability()),
        backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        [(gpu, torch.cuda.get_device_name(gpu), torch.cuda.get_device_capability(gpu)) for gpu in gpus],
        backends.cudnn.version() if gpus else None,
        torch.compiler.config.cache_key_tag,
        torch._functorch.config.get_config_copy(),
        shapes_config.get_config_copy(),  # type: ignore[attr-defined]
        [(name, value) for name, value in dynamo_settings if isinstance(value, (int, float))],
        sorted(TensorifyState.force_specializations),
    ]


def _current_shape_env() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


_text_of = functools.lru_cache(maxsize=4096, typed=True)(str)  # SymPy prints slowly


def describe_sizes(sizes: Sequence[Any]) -> list[Any]:
    return [size if isinstance(size, int) else _text_of(traced_expression(size)) for size in sizes]


def _facts_about(symbols: Iterable[sympy.Symbol]) -> list[str]:
    env = _current_shape_env()
    return sorted(f"{s.name} {env.var_to_range.get(s)} {_text_of(env.replace(s))}" for s in symbols)


def describe_shape_env() -> list[str]:
    """All that Dynamo has learnt of the symbols, their traced values included, since those steer schedules."""
    env = _current_shape_env()
    asserts = [item.expr for items in env.deferred_runtime_asserts.values() for item in items]
    groups = [guard.expr for guard in env.guards], asserts, env.divisible, getattr(env, "size_like", ())
    values = sorted((symbol.name, repr(float(v) if v.is_Float else v)) for symbol, v in env.backed_var_to_val.items())
    described = [env.settings, values, *(sorted(map(_text_of, group)) for group in groups)]
    return [*map(repr, described), *_facts_about(env.var_to_range)]


class TracingEffects:
    """What AOTAutograd's tracing tells Dynamo: guards on sizes, and floats that must become constants.

    It is made before the tracing and finished after it.
    """

    def __init__(self) -> None:
        env = _current_shape_env()
        self._symbols = list(env.backed_var_to_val)
        self._guards_before = len(env.guards), len(TracingContext.get().guards_context.aotautograd_guards)

    def finish(self) -> "TracingEffects":
        size_guards, alias_guards = self._guards_before
        if len(TracingContext.get().guards_context.aotautograd_guards) > alias_guards:
            raise ValueError("the graph writes to inputs that share memory")
        self._guards = [guard.expr for guard in _current_shape_env().guards[size_guards:]]
        if any(not guard.free_symbols <= set(self._symbols) for guard in self._guards):
            raise ValueError("tracing put a guard on a size that Dynamo does not know")
        self._facts = _facts_about(self._symbols)
        self._constant_floats = sorted(TensorifyState.force_specializations)
        return self

    def repeat(self) -> bool:
        """Whether Dynamo now knows what it knew after the tracing. If not, it has still learnt nothing false."""
        env = _current_shape_env()
        if not all(env.evaluate_expr(guard) for guard in self._guards) or _facts_about(self._symbols) != self._facts:
            return False
        TensorifyState.force_specializations.update(self._constant_floats)
        return True


_WRAPPING_STEPS = {False: "_aot_stage2c_make_inference_function", True: "_aot_stage2c_make_autograd_function"}


class Wrapping(NamedTuple):
    """The arguments of AOTAutograd's last step, which puts its per-call Python around the compiled graphs."""

    is_for_autograd: bool
    arguments: dict[str, Any]

    def apply(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
        backward = torch._dynamo.disable(backward)  # type: ignore[no-untyped-call]
        mark_boxed(backward)
        config = dataclasses.replace(self.arguments["aot_config"], aot_id=next(AOT_COUNTER))
        fresh = {
            "compiled_fw": forward,
            "compiled_fw_func": forward,
            "compiled_bw_func": backward,
            "aot_config": config,
        }
        arguments = {name: fresh.get(name, value) for name, value in self.arguments.items()}
        made = getattr(graph_compile, _WRAPPING_STEPS[self.is_for_autograd])(**arguments)
        return cast(Callable[..., Any], made[0] if isinstance(made, tuple) else made)


_Backward = tuple[GraphModule, Sequence[Any]]


@contextlib.contextmanager
def wrappings_noted() -> Iterator[list[Callable[[], tuple[Wrapping, _Backward | None]]]]:
    """Yields a list that gains an item whenever AOTAutograd wraps a graph. For use under Dynamo's compile lock."""
    noted: list[Callable[[], tuple[Wrapping, _Backward | None]]] = []
    usual = {name: getattr(graph_compile, name) for name in _WRAPPING_STEPS.values() if hasattr(graph_compile, name)}

    def noting(name: str, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(usual[name]).bind(*args, **kwargs).arguments
        noted.append(functools.partial(_portable_wrapping, name == _WRAPPING_STEPS[True], arguments))
        return usual[name](*args, **kwargs)

    vars(graph_compile).update({name: functools.partial(noting, name) for name in usual})
    try:
        yield noted
    finally:
        vars(graph_compile).update(usual)


def _portable_wrapping(is_for_autograd: bool, arguments: dict[str, Any]) -> tuple[Wrapping, _Backward | None]:
    meta, config = arguments["fw_metadata"], arguments["aot_config"]
    if meta.tokens or meta.num_graphsafe_rng_states or arguments.get("maybe_subclass_meta"):
        raise ValueError("the graph has side effects, generators or tensor subclasses")
    unset = ("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn", "decompositions")
    unset_too = ("aot_autograd_arg_pos_to_source", "cache_info", "precompile_backend_id")
    fields = {field.name: None for field in dataclasses.fields(config) if field.name in unset + unset_too}
    portable: dict[str, Any] = dict.fromkeys(("compiled_fw", "compiled_fw_func", "compiled_bw_func", "bw_compiler"))
    portable |= {"entry": None, "try_save_cache_entry": None, "flat_args": []}
    portable["aot_config"] = dataclasses.replace(config, **fields)
    backward = None
    if is_for_autograd:
        info = arguments["lazy_backward_info"]
        backward = info.bw_module, info.placeholder_list
        rebuild, (body, *rest) = info.bw_module.__reduce__()  # compiled autograd traces the backward graph again
        portable["lazy_backward_info"] = CachedAutogradLazyBackwardCompileInfo(
            functools.partial(rebuild, body | {"meta": {}}, *rest)
        )
    return Wrapping(is_for_autograd, {name: portable.get(name, value) for name, value in arguments.items()}), backward
