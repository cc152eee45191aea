"""Counter-based generators (Salmon et al., 2011), which number their blocks as XLA does on a CPU."""

from collections.abc import Sequence

from jax2tflite.emitter.ir import Shape, Value, b, constant, dims, dtypes
from jax2tflite.emitter.ir.dtypes import I32, U32, U64
from jax2tflite.emitter.lowering.registry import Types, lowers, sizes_of

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _words(x: Value) -> list[Value]:
    """The low and the high half of a uint64."""
    return [b.cast(x, U32), b.cast(x >> 32, U32)]


def _joined(low: Value, high: Value) -> Value:
    return b.cast(low, U64) + (b.cast(high, U64) << 32)


@lowers("cu_threefry2x32", "cu_threefry2x32_ffi", "hip_threefry2x32", "hip_threefry2x32_ffi")
def threefry(key_0: Value, key_1: Value, x: Value, y: Value, *_: Value) -> list[Value]:
    """Threefry-2x32 with 20 rounds."""
    keys = (key_0, key_1, key_0 ^ key_1 ^ _THREEFRY_PARITY)
    x, y = x + key_0, y + key_1
    for group in range(1, 6):
        for by in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << by) | (y >> 32 - by)) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return [x, y]


def _philox(key: Sequence[Value], block: Sequence[Value]) -> Sequence[Value]:
    """Philox-4x32 with 10 rounds."""
    for _ in range(10):
        (low_0, high_0), (low_1, high_1) = (
            _words(b.cast(word, U64) * multiplier) for word, multiplier in zip(block[::2], _PHILOX_MULTIPLIERS)
        )
        block = [high_1 ^ block[1] ^ key[0], low_1, high_0 ^ block[3] ^ key[1], low_0]
        key = [word + step for word, step in zip(key, _PHILOX_KEY_STEPS)]
    return block


@lowers("rng_bit_generator", "stablehlo.dynamic_rng_bit_generator")
def rng_bit_generator(state: Value, *shape: Value, rng_algorithm: str, types: Types) -> list[Value]:
    """The state is a key and a counter. Narrow results are the low bits of 32, and the default is Philox."""
    sizes, dtype = sizes_of(shape[0]) if shape else types[1].shape, types[1].dtype
    key, counter = b.unstack(state, 0)
    generate = _threefry_bits if rng_algorithm == "THREE_FRY" else _philox_bits
    bits, blocks = generate(key, counter, sizes, dtypes.bits(dtype) == 64)
    return [b.stack([key, counter + b.cast(blocks, U64)]), b.cast(b.reshape(bits, sizes), dtype)]


def _philox_bits(key: Value, counter: Value, shape: Shape, wide: bool) -> tuple[Value, Value]:
    """The flat result, and how many blocks it took. The key is also the high half of the 128-bit counter."""
    total, per_block = dims.product(shape), 2 if wide else 4
    blocks = dims.ceil_div(total, per_block)
    low = counter + b.cast(b.iota(blocks), U64)
    words = _philox(_words(key), [*_words(low), *_words(key + b.cast(low < counter, U64))])
    numbers = b.stack([_joined(*words[:2]), _joined(*words[2:])] if wide else words, 1)
    return b.slice_axis(b.reshape(numbers, [blocks * per_block]), 0, 0, total), constant(blocks, I32)


def _threefry_bits(key: Value, counter: Value, shape: Shape, wide: bool) -> tuple[Value, Value]:
    """The flat result, and how many blocks it took. A block's two words are neighbours along one of the axes."""
    total = constant(dims.product(shape), I32)
    places = b.iota(dims.product(shape))

    def block(number: Value) -> list[Value]:
        return threefry(*_words(key), *_words(counter + b.cast(number, U64)))

    if wide:
        return _joined(*block(places)), total
    size, stride = _paired_axis(shape)
    pairs, along = (size + 1) // 2, places // stride % size
    first, second = block((places // (stride * size) * pairs + along // 2) * stride + places % stride)
    return b.where(b.equal(along % 2, 0), first, second), total // size * pairs


def _paired_axis(shape: Shape) -> tuple[Value, Value]:
    """The size and the stride of the first axis of even size or, if there is none, of the first longest axis."""
    size = stride = constant(1, I32)
    for axis in reversed(range(len(shape))):
        candidate = b.maximum(constant(shape[axis], I32), 1)
        wins = b.equal(candidate % 2, 0) | (b.equal(size % 2, 1) & (candidate >= size))
        inner = b.maximum(constant(dims.product(shape[axis + 1 :]), I32), 1)
        size, stride = b.where(wins, candidate, size), b.where(wins, inner, stride)
    return size, stride
