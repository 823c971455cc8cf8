"""The casts against torch, and the lazy transforms against numpy."""

import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mobius import MobiusError
from mobius.components import tensors
from mobius.components.dtypes import DType, all_finite, bits, convert
from mobius.components.initializer import StreamedTensor
from mobius.components.quantize import combine, quantize
from mobius.components.tensors import Weight, cast, concatenate, equal, interleave, transpose
from mobius.exporter.writer import MODEL, write_model

TORCH = {DType.BF16: torch.bfloat16, DType.F16: torch.float16, DType.F32: torch.float32}
HALVES = [DType.BF16, DType.F16]
EVERY = np.arange(1 << 16, dtype=np.uint16)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
dtypes = st.sampled_from(list(TORCH))


def as_torch(patterns, dtype):
    return torch.from_numpy(patterns.view(f"i{dtype.itemsize}").copy()).view(TORCH[dtype])


def assert_casts_as_torch(patterns, source, target):
    """Bit for bit, but for which NaN it is."""
    expected = as_torch(patterns, source).to(TORCH[target])
    found = as_torch(convert(patterns.view(source.numpy), target.numpy), target)
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(x[~expected.isnan()].view(torch.uint8) for x in (found, expected)))


@pytest.mark.parametrize("target", TORCH)
@pytest.mark.parametrize("source", HALVES)
def test_every_16_bit_value(source, target):
    assert_casts_as_torch(EVERY, source, target)


def test_every_bf16_value_among_ordinary_ones():
    """A tile with few values outside f16's normal range goes another way."""
    patterns = np.full((len(EVERY), 20), 0x3C23, np.uint16)
    patterns[:, 7] = EVERY
    for layout in (patterns, patterns.T, patterns[:, 2:]):
        assert_casts_as_torch(layout, DType.BF16, DType.F16)


@pytest.mark.parametrize("target", HALVES)
def test_f32_at_and_beside_every_tie(target):
    values = as_torch(EVERY[:0x8000], target).double()
    values = values[values.isfinite()]
    above = torch.cat([values[1:], 2 * values[-1:] - values[-2:-1]])
    ties = ((values + above) / 2).float().numpy().view(np.uint32)
    patterns = np.concatenate([ties - 1, ties, ties + 1])
    for some in (patterns, patterns[patterns < ties[-1]]):  # one overflow sends all the values another way
        assert_casts_as_torch(np.concatenate([some, some | 1 << 31]), DType.F32, target)


def test_fp8_at_and_beside_every_tie():
    """Each tie is a bf16 value. torch saturates or not by version, so this stays within the range."""
    ties = EVERY[1:0x43E0].astype(np.uint32) << 16
    patterns = np.concatenate([ties - 1, ties, ties + 1, ties + 0x8000])
    values = np.concatenate([patterns, patterns | 1 << 31]).view(np.float32)
    codes, expected = convert(values, DType.F8.numpy), torch.from_numpy(values).to(torch.float8_e4m3fn)
    assert np.array_equal(bits(codes), expected.view(torch.uint8).numpy())
    assert np.array_equal(convert(codes, DType.F32.numpy), expected.float().numpy())


@seeded
@given(st.lists(st.integers(0, 2**32 - 1) | st.floats(width=32).map(lambda x: np.float32(x).view("u4")), min_size=1))
def test_any_f32(patterns):
    patterns = np.array(patterns, np.uint32)
    for target in HALVES:
        assert_casts_as_torch(patterns, DType.F32, target)
    assert all_finite(patterns.view(np.float32)) == as_torch(patterns, DType.F32).isfinite().all()


def weight(values, dtype):
    matrix = values.reshape(-1, values.shape[-1])
    return Weight("w", values.shape, dtype, lambda rows, columns: matrix[rows, columns])


whole = Weight.whole


def written(*weights):
    """The bytes of each, as they come back from a saved model."""
    values = [ir.val(f"w{i}", const_value=StreamedTensor(x, f"w{i}")) for i, x in enumerate(weights)]
    with tempfile.TemporaryDirectory() as folder:
        write_model(ir.Model(ir.Graph([], [], nodes=[], initializers=values), ir_version=10), Path(folder))
        return [value.const_value.tobytes() for value in ir.load(Path(folder, MODEL)).graph.initializers.values()]


@pytest.mark.parametrize(("source", "target"), [(DType.BF16, DType.F16), (DType.F16, DType.BF16), (DType.F16,) * 2])
def test_exactly_the_values_that_would_not_be_finite_are_reported(source, target):
    stored = as_torch(EVERY, source)
    finite, fits = stored.isfinite().numpy(), stored.to(TORCH[target]).isfinite().numpy()
    assert whole(cast(weight(EVERY[fits].view(source.numpy), source), target)).size == fits.sum()
    for pattern in EVERY[~fits]:
        with pytest.raises(MobiusError) as caught:
            cast(weight(np.array([0, pattern], np.uint16).view(source.numpy), source), target).read(*[slice(0, 2)] * 2)
        assert ("overflows" in str(caught.value)) == finite[pattern]


@pytest.mark.parametrize(("target", "largest"), [(DType.F16, 65519.99), (DType.BF16, 3.396e38)])
def test_f32_overflows_only_where_rounding_does(target, largest):
    values = np.array([largest, -largest], np.float32)
    assert whole(cast(weight(values, DType.F32), target)).astype("f8")[0] == torch.finfo(TORCH[target]).max
    with pytest.raises(MobiusError, match=f"overflows {target}"):
        whole(cast(weight(values * np.float32(1.001), DType.F32), target))


def random(seed, shape, dtype):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32).astype(dtype.numpy)


SIZES = st.sampled_from([1, 2, 3, 31, 63, 64, 65, 127, 128, 129, 257, 513])
BYTES = st.sampled_from([1, 100, 777, 4096, 70_000, 1 << 20])


@seeded
@given(st.lists(st.tuples(SIZES, dtypes), min_size=1, max_size=4), SIZES, dtypes, BYTES, BYTES, st.integers(0, 2))
def test_cast_concatenate_and_transpose(parts, columns, target, strip, tile, turns):
    arrays = [random(i, (rows, columns), dtype) for i, (rows, dtype) in enumerate(parts)]
    lazy = concatenate([cast(weight(x, dtype), target) for x, (_, dtype) in zip(arrays, parts, strict=True)])
    expected = np.concatenate([x.astype(np.float32).astype(target.numpy) for x in arrays])
    for _ in range(turns):
        lazy, expected = transpose(lazy), expected.T
    least = expected.nbytes // 40  # bounds the number of strips, and with it the time
    with mock.patch.multiple(tensors, BLOCK_BYTES=max(strip, least), TILE_BYTES=max(tile, least)):
        assert lazy.shape == expected.shape
        assert np.array_equal(bits(whole(lazy)), bits(expected))
        assert written(lazy) == [expected.tobytes()]


@seeded
@given(st.lists(SIZES, min_size=1, max_size=4), dtypes, BYTES)
def test_concatenate_vectors(sizes, dtype, size):
    arrays = [random(i, (n,), dtype) for i, n in enumerate(sizes)]
    with mock.patch.multiple(tensors, BLOCK_BYTES=size, TILE_BYTES=size):
        assert np.array_equal(
            bits(whole(concatenate([weight(x, dtype) for x in arrays]))), bits(np.concatenate(arrays))
        )


@seeded
@given(SIZES, SIZES, dtypes, BYTES, st.integers(0, 1 << 20))
def test_equal_sees_any_one_difference(rows, columns, dtype, tile, place):
    values = random(0, (rows, columns), dtype)
    other = values.copy()
    with mock.patch.object(tensors, "TILE_BYTES", tile):
        assert equal(weight(values, dtype), weight(other, dtype))
        bits(other).flat[place % other.size] ^= 1
        assert not equal(weight(values, dtype), weight(other, dtype))


def test_a_tall_matrix_is_transposed_in_one_pass():
    values, read = random(0, (1003, 16), DType.F16), []
    source = Weight("head", values.shape, DType.F16, lambda *tile: read.append(values[tile].shape) or values[tile])
    with mock.patch.multiple(tensors, BLOCK_BYTES=1000, _TALL=1000):
        assert written(weight(values, DType.F16), transpose(source)) == [values.tobytes(), values.T.tobytes()]
    assert sum(rows for rows, _ in read) < 1.1 * 1003


def test_large_blocks_share_buffers_and_keep_their_values():
    arrays = [random(i, (rows, 1024), DType.F16) for i, rows in enumerate([1500, 3, 2100, 1100, 1100, 70, 1300])]
    assert written(*(transpose(weight(x, DType.F16)) for x in arrays)) == [x.T.tobytes() for x in arrays]


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_codes_and_scales_come_from_one_pass(kind):
    values, read = random(0, (2, 300, 256), DType.F16), []

    def source(x):
        return Weight("w", x.shape, DType.F16, lambda *tile: read.append(len(x[tile])) or x[tile])

    both = combine(lambda parts: interleave(*parts), [quantize(source(x), kind) for x in values])
    expected = quantize(weight(values.transpose(1, 0, 2), DType.F16), kind)
    with mock.patch.object(tensors, "TILE_BYTES", 1 << 15):
        assert written(both.codes, both.scales) == [whole(expected.codes).tobytes(), whole(expected.scales).tobytes()]
    assert sum(read) < 1.1 * 600


def test_a_weight_that_falls_short_is_not_padded():
    short = replace(weight(random(0, (99, 16), DType.F16), DType.F16), shape=(100, 16))
    with pytest.raises(RuntimeError, match=r"w0 gave \(99, 16\)"):
        written(short)
