"""What generated Triton kernels share. They import it as ``fb``. Importing it imports Triton.

A block of rows is [rows, length], and what a row reduces to is [rows, 1].
"""

# Triton would take annotations for types to compile with.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl
from triton.language.extra import libdevice

# Arithmetic, where Triton's own differs from PyTorch's.


@triton.jit
def _bits(x):
    BITS: tl.constexpr = x.dtype.primitive_bitwidth  # Triton 3.1 has no arithmetic on a plain int
    return x.to(tl.int64 if BITS == 64 else tl.int32, bitcast=True)


@triton.jit
def neg(x):
    """Triton's ``-x`` is ``0 - x``, which never gives -0."""
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    bits = _bits(x)
    return (bits ^ tl.full([], -(1 << (BITS - 1)), bits.dtype)).to(x.dtype, bitcast=True)


@triton.jit
def minus(x):
    """An integer's ``-x``. Triton 3.1 takes ``c - tl.arange(...)`` to ascend, and so loads the wrong elements."""
    return ~x + 1


@triton.jit
def sign_bit(x):
    return _bits(x) < 0


@triton.jit
def maximum(x, y):
    """A NaN wins."""
    if x.dtype == tl.float32:
        result = tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)
    else:
        result = tl.where((x > y) | (x != x), x, y)
    return result


@triton.jit
def minimum(x, y):
    """A NaN wins."""
    if x.dtype == tl.float32:
        result = tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)
    else:
        result = tl.where((x < y) | (x != x), x, y)
    return result


@triton.jit
def log_add_exp(x, y):
    is_same_infinity = (x == y) & (tl.abs(x) == float("inf"))
    return tl.where(is_same_infinity, x, maximum(x, y) + libdevice.log1p(libdevice.exp(neg(tl.abs(x - y)))))


@triton.jit
def _over_zero(x):
    """What the hardware's division gives, and so eager too. It divides in 32 bits where it can."""
    result = tl.full([], -1, x.dtype)
    if x.dtype == tl.int64:
        result = tl.where((x >> 32) == 0, tl.full([], 0xFFFFFFFF, tl.int64), result)
    return result


@triton.jit
def div(x, y):
    """Of integers. It truncates, and wraps."""
    return tl.where(y == -1, minus(x), tl.where(y == 0, _over_zero(x), x // tl.where((y == 0) | (y == -1), 1, y)))


@triton.jit
def rem(x, y):
    """Of integers. It takes the sign of ``x``."""
    return tl.where(y == 0, _over_zero(x), x % tl.where((y == 0) | (y == -1), 1, y))


@triton.jit
def shl(x, count):
    return tl.where((count >= 0) & (count < x.dtype.primitive_bitwidth), x << count, 0)


@triton.jit
def shr(x, count):
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    return x >> tl.where((count >= 0) & (count < BITS), count, BITS - 1)


# Indices.


@triton.jit
def floor_div(a, b):
    """Python's ``//``, but 0 where ``b`` is."""
    divisor = tl.where(b == 0, 1, b)
    return tl.where(b == 0, 0, a // divisor - ((a % divisor != 0) & ((divisor < 0) != (a < 0))).to(tl.int32))


@triton.jit
def floor_mod(a, b):
    return tl.where(b == 0, 0, a - floor_div(a, b) * b)


@triton.jit
def from_end_if_negative(index, extent):
    return tl.where(index < 0, index + extent, index)


@triton.jit
def check_index(index, extent, wanted):
    """The index, or 0 where it is not wanted. Triton keeps the assertion only with ``debug=True``."""
    is_inside = (index >= 0) & (index < extent)
    tl.device_assert(is_inside | (wanted == 0), "index out of range")
    return tl.where(is_inside & wanted, index, 0)


@triton.jit
def report_bad_index(index, extent, wanted, faults):
    """The same, but it tells the host. An assertion would end all work on the GPU."""
    is_inside = (index >= 0) & (index < extent)
    tl.store(faults + index * 0, 1, (is_inside == 0) & wanted)
    return tl.where(is_inside & wanted, index, 0)


@triton.jit
def place_tile(tile, tiles_m, tiles_n):
    """A product's tiles go down a band of rows before they go across, so that those in flight share operands in L2."""
    BAND: tl.constexpr = 8
    top = tile // (BAND * tiles_n) * BAND
    height = tl.minimum(tiles_m - top, BAND)
    within = tile % (BAND * tiles_n)
    return top + within % height, within // height


# Reductions.


@triton.jit
def _multiply(x, y):
    return x * y


@triton.jit
def sum_of_rows(x):
    return tl.sum(x, 1)[:, None] + 0  # a sum starts from +0


@triton.jit
def prod_of_rows(x):
    return tl.reduce(x, 1, _multiply)[:, None]


@triton.jit
def max_of_rows(x):
    return tl.reduce(x, 1, maximum)[:, None]


@triton.jit
def min_of_rows(x):
    return tl.reduce(x, 1, minimum)[:, None]


@triton.jit
def _first_best(beats, best, at, x, position):
    """A NaN comes before all numbers, and the lowest position among equals."""
    ties = (x == best) | ((x != x) & (best != best))
    wins = beats | ((x != x) & (best == best)) | (ties & (position < at))
    return tl.where(wins, x, best), tl.where(wins, position, at)


@triton.jit
def first_greatest(best, at, x, position):
    return _first_best(x > best, best, at, x, position.to(at.dtype))


@triton.jit
def first_least(best, at, x, position):
    return _first_best(x < best, best, at, x, position.to(at.dtype))


@triton.jit
def argmax_of_rows(x, position):
    _, at = tl.reduce((x, position), 1, first_greatest)
    return at[:, None].to(tl.int64)


@triton.jit
def argmin_of_rows(x, position):
    _, at = tl.reduce((x, position), 1, first_least)
    return at[:, None].to(tl.int64)


@triton.jit
def exp_sum_step(top, exp_sum, x):
    """Each lane's maximum, and its sum of exp(x - maximum), which is rescaled whenever the maximum rises."""
    ratio = tl.exp(-tl.abs(tl.where(x == top, 0.0, x - top)))
    return maximum(top, x), tl.where(x > top, tl.fma(exp_sum, ratio, 1.0), exp_sum + ratio)


@triton.jit
def exp_sum_of_rows(top, exp_sum, row_top):
    return sum_of_rows(exp_sum * libdevice.exp(top - row_top))


@triton.jit
def welford_step(mean, spread, x, count, wanted):
    """Each lane's mean, and its sum of squared distances from that, with ``x`` as its ``count``-th value."""
    distance = tl.where(wanted, x - mean, 0.0)
    step = distance * (1.0 / tl.cast(count, tl.float32))
    return mean + step, tl.fma(distance, distance - step, spread)


@triton.jit
def welford_of_rows(mean, spread, length, centre):
    """The sum of squared distances from ``centre``, over rows whose values were dealt to the lanes in turn."""
    LANES: tl.constexpr = mean.shape[1]
    count = ((minus(tl.arange(0, LANES)[None, :]) + length + (LANES - 1)) // LANES).to(tl.float32)
    distance = tl.where(count > 0, mean - centre, 0.0)
    return sum_of_rows(spread + count * distance * distance)


# Scans.


@triton.jit
def running_sum(x):
    return tl.cumsum(x, 1)


@triton.jit
def running_prod(x):
    return tl.associative_scan(x, 1, _multiply)


@triton.jit
def running_max(x):
    return tl.associative_scan(x, 1, maximum)


@triton.jit
def running_min(x):
    return tl.associative_scan(x, 1, minimum)


@triton.jit
def running_logsumexp(x):
    return tl.associative_scan(x, 1, log_add_exp)


@triton.jit
def last_of_rows(x):
    is_last = tl.arange(0, x.shape[1])[None, :] == x.shape[1] - 1
    return tl.sum(tl.where(is_last, _bits(x), 0), 1)[:, None].to(x.dtype, bitcast=True)


# Random numbers, with the bits that PyTorch's kernels give. Those have `threads` threads, each with a subsequence of
# Philox4x32-10 to itself, and take turns at runs of elements.


@triton.jit
def open_stream(seed, offset, captured, skipped):
    """The key and the first counter. In a captured graph, ``seed`` and ``offset`` are addresses."""
    key, start = tl.cast(seed, tl.int64), tl.cast(offset, tl.int64)
    is_captured = tl.cast(captured, tl.int64) >= 0
    # Under an `if`, a value can share a register with its address, which Triton's load clears before it reads.
    key = tl.where(is_captured, tl.load(key.to(tl.pointer_type(tl.int64)), is_captured), key)
    start = tl.where(is_captured, tl.load(start.to(tl.pointer_type(tl.int64)), is_captured) + captured, start)
    return key.to(tl.uint64), (start + skipped).to(tl.uint64) >> 2


@triton.jit
def common_run(count, WIDEST: tl.constexpr):
    lowest_bit = tl.cast(count, tl.int64) | WIDEST
    return lowest_bit & -lowest_bit


@triton.jit
def _draw(key, counter, threads, position, run, PER_BLOCK: tl.constexpr):
    """A block of four words, and which of its values the element takes. A longer run than 1 starts a new block."""
    stride, at, length = tl.cast(threads, tl.uint32), tl.cast(position, tl.uint32), tl.cast(run, tl.uint32)
    one, two, four = tl.full([], 1, tl.uint32), tl.full([], 2, tl.uint32), tl.full([], 4, tl.uint32)
    values = tl.full([], PER_BLOCK, tl.uint32)
    turn = at // length // stride
    thread = at // length - turn * stride
    block = tl.where(length == one, turn // values, tl.where(length > four, turn * two + at // four % two, turn))
    slot = tl.where(length == one, turn % values, at % length % four)
    place = counter + block.to(tl.uint64)
    a, b, c, d = tl.philox(key, place.to(tl.uint32), (place >> 32).to(tl.uint32), thread, tl.zeros_like(thread))
    return a, b, c, d, slot.to(tl.int32)


@triton.jit
def _word(a, b, c, d, slot):
    return tl.where(slot < 2, tl.where(slot == 0, a, b), tl.where(slot == 2, c, d))


@triton.jit
def _unit_float(word):
    return tl.fma(word.to(tl.float32), 2.0**-32, 2.0**-33)


@triton.jit
def _unit_double(low, high):
    step = tl.full([], 2.0**-53, tl.float64)
    return tl.fma((low.to(tl.uint64) ^ (high.to(tl.uint64) << 21)).to(tl.float64), step, step * 0.5)


@triton.jit
def uniform(key, counter, threads, position, run, dtype: tl.constexpr):
    """In (0, 1]."""
    if dtype == tl.float32:
        a, b, c, d, slot = _draw(key, counter, threads, position, run, 4)
        result = _unit_float(_word(a, b, c, d, slot))
    else:
        a, b, c, d, slot = _draw(key, counter, threads, position, run, 2)
        result = _unit_double(tl.where(slot == 0, a, c), tl.where(slot == 0, b, d))
    return result


@triton.jit
def normal(key, counter, threads, position, dtype: tl.constexpr):
    """By Box and Muller."""
    if dtype == tl.float32:
        a, b, c, d, slot = _draw(key, counter, threads, position, 1, 4)
        step = tl.full([], 6.2831855 * 2.0**-32, tl.float32)
        radius = tl.sqrt_rn(-2.0 * libdevice.log(_unit_float(tl.where(slot < 2, a, c))))
        angle = tl.fma(tl.where(slot < 2, b, d).to(tl.float32), step, step * 0.5)
        result = tl.where(slot % 2 == 0, libdevice.fast_sinf(angle), libdevice.fast_cosf(angle)) * radius
    else:
        a, b, c, d, slot = _draw(key, counter, threads, position, 1, 2)
        radius = libdevice.sqrt(-2.0 * libdevice.log(_unit_double(a, b)))
        half_turns = 2.0 * _unit_double(c, d)
        result = tl.where(slot == 0, libdevice.sinpi(half_turns), libdevice.cospi(half_turns)) * radius
    return result


@triton.jit
def integer(key, counter, threads, position, PER_BLOCK: tl.constexpr, RANGE: tl.constexpr):
    """In [0, RANGE)."""
    a, b, c, d, slot = _draw(key, counter, threads, position, 1, PER_BLOCK)
    if PER_BLOCK == 4:
        result = _word(a, b, c, d, slot) % tl.full([], RANGE, tl.uint32)
    else:
        wide = (tl.where(slot == 0, a, c).to(tl.uint64) << 32) | tl.where(slot == 0, b, d).to(tl.uint64)
        result = wide % tl.full([], RANGE, tl.uint64)
    return result.to(tl.int64)
