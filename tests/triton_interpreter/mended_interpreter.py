"""Triton's interpreter, with what it lacks to give a GPU's values. TRITON_INTERPRET must be set before this import."""

import ctypes
import ctypes.util

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

# The bytes that the running kernel may touch, as (start, end) pairs.
allowed = []
_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


def _from_libm(name, arity=1):
    function = getattr(_LIBM, name)
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * arity
    return np.vectorize(function, otypes=[np.float64])


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(np.ascontiguousarray(data), dtype), tl.block_type(dtype, list(data.shape)))


def _stand_in(function):
    """It computes in float64, and rounds once."""

    def call(*operands):
        like = max((x for x in operands if isinstance(x, tl.tensor)), key=lambda x: len(x.shape))
        values = [x.handle.data if isinstance(x, tl.tensor) else np.float32(x) for x in operands]
        assert all(x.dtype == like.handle.data.dtype for x in values), "libdevice does not promote"
        result = function(*(x.astype(np.float64) for x in values)).astype(like.handle.data.dtype)
        return _tensor(result, like.dtype) if like.shape else tl.tensor(TensorHandle(result, like.dtype), like.type)

    return call


def _supply_libdevice():
    same = (
        "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc rint fmod hypot copysign"
    )
    functions = {name: getattr(np, name) for name in same.split()}
    functions |= {
        f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    }
    functions |= {name: _from_libm(name) for name in ("erf", "erfc", "lgamma", "j0", "j1", "y0", "y1")}
    functions |= {
        "pow": _from_libm("pow", 2),
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "fast_sinf": np.sin,
        "fast_cosf": np.cos,
    }
    functions |= {"sinpi": lambda x: np.sin(np.pi * x), "cospi": lambda x: np.cos(np.pi * x)}
    for name, function in functions.items():
        assert hasattr(libdevice, name)
        setattr(libdevice, name, _stand_in(function))


def _widened(handle):
    """NumPy has no bfloat16, so the interpreter holds its bits."""
    is_bits = handle.dtype.scalar == tl.bfloat16
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if is_bits else handle.data


def _cast(self, source, to):
    """The interpreter's own truncates to bfloat16."""
    data = _widened(source)
    if to.scalar == tl.bfloat16:
        rounded = torch.tensor(np.ascontiguousarray(data)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), to.scalar)
    return TensorHandle(data.astype(interpreter._get_np_dtype(to.scalar)), to.scalar)


def _dot(self, a, b, total, *_):
    return TensorHandle(_widened(a).astype(np.float32) @ _widened(b).astype(np.float32) + total.data, tl.float32)


def _fma(self, x, y, z):
    exact = x.data.astype(np.longdouble) * y.data + z.data
    return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _combine(function, left, right, operands):
    dtypes = [x.dtype for x in operands] * 2
    result = function(*(_tensor(data, dtype) for data, dtype in zip([*left, *right], dtypes, strict=True)))
    return [x.handle.data for x in (result if isinstance(result, tuple) else [result])]


def _reduce(self, operands):
    """As a tree, and so a block at a time. The interpreter's own takes one element at a time."""
    assert self.axis == 1
    blocks = [x.handle.data for x in operands]
    while blocks[0].shape[1] > 1:
        blocks = _combine(self.combine_fn, [x[:, ::2] for x in blocks], [x[:, 1::2] for x in blocks], operands)
    return [_tensor(data[:, 0], x.dtype) for data, x in zip(blocks, operands, strict=True)]


def _scan(self, operands):
    assert self.axis == 1
    (block,), back = [x.handle.data.copy() for x in operands], 1
    while back < block.shape[1]:
        earlier = np.roll(block, back, 1)
        block[:, back:] = _combine(self.combine_fn, [earlier], [block], operands)[0][:, back:]
        back *= 2
    return [_tensor(block, operands[0].dtype)]


def _within_bounds(access, pointers_at, mask_at):
    def checked(self, *arguments, **options):
        pointers = arguments[pointers_at].data
        wanted = pointers[np.broadcast_to(arguments[mask_at].data, pointers.shape)]
        inside = sum((wanted >= start) & (wanted < end) for start, end in allowed)
        assert np.all(inside), "a kernel reaches outside its tensors"
        return access(self, *arguments, **options)

    return checked


def _assert(self, condition, message, *_):
    assert np.all(condition.data), message


def _typed(binary_op):
    """Some versions give a comparison its operands' type."""

    def apply(self, *arguments):
        result = binary_op(self, *arguments)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    return apply


def _with_index(patch_tensor):
    """Some versions read a loop's bound in a way that NumPy 2.4 refuses."""

    def patch(tensor, *scope):
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: self.handle.data.item()

    return patch


def mend():
    interpreter._patch_lang_tensor = _with_index(interpreter._patch_lang_tensor)
    _supply_libdevice()
    np.seterr(all="ignore")
    builder = InterpreterBuilder
    builder.cast_impl, builder.create_dot, builder.create_fma, builder.create_assert = _cast, _dot, _fma, _assert
    builder.binary_op = _typed(builder.binary_op)
    builder.create_masked_load = _within_bounds(builder.create_masked_load, 0, 1)
    builder.create_masked_store = _within_bounds(builder.create_masked_store, 0, 2)
    builder.create_atomic_rmw = _within_bounds(builder.create_atomic_rmw, 1, 3)
    ReduceOps.generic_reduce, ScanOps.generic_scan = _reduce, _scan
    options = interpreter.interpreter_builder.options
    object.__setattr__(options, "debug", True)
    object.__setattr__(options, "sanitize_overflow", False)
