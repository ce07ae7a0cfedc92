"""The emulator's proof: plain Triton kernels, of the kinds that AMD's cards run every day.

Triton's back end and the emulator each have their own statement of every lane layout. Inputs are
small whole numbers, so that every answer is exact and any disagreement shows.
"""

import pytest
import torch
import triton
import triton.language as tl

from tests.conftest import EMULATED
from tests.support import FN

pytestmark = pytest.mark.sample

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
TILES = [16] if EMULATED == "gfx1250" else [16, 32]


@pytest.fixture
def dtype(request, chip):
    return chip.device.native_fp8.dtype if request.param == "fp8" else request.param


def whole(*shape, dtype=F32):
    return torch.randint(-7, 8, shape).to(dtype)


def uses(binary, pattern):
    return pattern in binary.asm["llir"]


@triton.jit
def _tile(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr, strides):
    return pointer + tl.arange(0, ROWS)[:, None] * strides[0] + tl.arange(0, COLUMNS) * strides[1]


@triton.jit
def _matmul(a, b, out, a_strides, b_strides, steps, M: tl.constexpr, K: tl.constexpr):
    total = tl.zeros([M, M], tl.float32)
    for step in range(steps):
        left = tl.load(_tile(a + step * K * a_strides[1], M, K, a_strides))
        right = tl.load(_tile(b + step * K * b_strides[0], K, M, b_strides))
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(_tile(out, M, M, (M, 1)), total)


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(
    ("dtype", "depth"),
    [(F32, 16), (F16, 64), (BF16, 64), ("fp8", 128), ("fp8", 32)],
    indirect=["dtype"],
)
def test_a_pipelined_matrix_product(chip, dtype, depth, tile):
    """B's rows are contiguous, so it reaches the matrix units through a transposing load."""
    if chip.arch == "gfx1250" and depth == 32:
        depth = 64  # WMMA's shallowest FP8 instruction.
    a, b, out = whole(64, 3 * depth, dtype=dtype), whole(3 * depth, 64, dtype=dtype), whole(64, 64)
    binary = _matmul[(1,)](
        a, b, out, a.stride(), b.stride(), 3, 64, depth, matrix_instr_nonkdim=tile, num_stages=2
    )
    assert torch.equal(out, a.float() @ b.float())
    assert uses(binary, f".f32.{tile}x{tile}x")


def test_a_pipelined_product_of_tensors_in_a_large_pool():
    """Without buffers, the loads ahead take other instructions."""
    a, b = torch.empty(2**30, dtype=BF16)[: 2 * 64 * 192].view(2, 64, 192).copy_(whole(2, 64, 192))
    out = torch.empty(64, 64)
    binary = _matmul[(1,)](a, b, out, a.stride(), b.T.stride(), 3, 64, 64, num_stages=2)
    assert torch.equal(out, a.float() @ b.float().T)
    assert not uses(binary, "buffer.load")


@triton.jit
def _scaled_matmul(a, a_scales, b, b_scales, out, A: tl.constexpr, B: tl.constexpr):
    A_BYTES: tl.constexpr = 128 if A == "e2m1" else 256
    B_BYTES: tl.constexpr = 128 if B == "e2m1" else 256
    product = tl.dot_scaled(
        tl.load(_tile(a, 64, A_BYTES, (A_BYTES, 1))),
        tl.load(_tile(a_scales, 64, 8, (8, 1))),
        A,
        tl.load(_tile(b, B_BYTES, 64, (1, B_BYTES))),
        tl.load(_tile(b_scales, 64, 8, (8, 1))),
        B,
    )
    tl.store(_tile(out, 64, 64, (64, 1)), product)


def microscaled(format):
    """Codes `[64, 256]`, their scales, and what they stand for."""
    scales = torch.randint(126, 130, (64, 8), dtype=torch.uint8)
    if format == "e4m3":
        codes = whole(64, 256, dtype=FN)
        values = codes.float()
    else:
        codes = torch.randint(256, (64, 128), dtype=torch.uint8)
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        nibbles = torch.stack([codes % 16, codes // 16], dim=2).flatten(1).long()
        values = torch.cat([magnitudes, -magnitudes])[nibbles]
    return codes, scales, values * (scales - 127.0).exp2().repeat_interleave(32, dim=1)


@pytest.mark.skipif(EMULATED == "gfx942", reason="it has no scaled instructions")
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("formats", [("e2m1", "e2m1"), ("e4m3", "e4m3"), ("e4m3", "e2m1")], ids=str)
def test_a_scaled_matrix_product(formats, tile):
    """Mixed formats matter: an error in the order of K would cancel between two of one format."""
    (*a, left), (*b, right) = map(microscaled, formats)
    out = torch.empty(64, 64)
    binary = _scaled_matmul[(1,)](*a, *b, out, *formats, matrix_instr_nonkdim=tile)
    assert torch.equal(out, left @ right.T)
    assert uses(binary, f".scale.f32.{tile}x{tile}x")


@triton.jit
def _chained(q, k, v, out):
    scores = tl.dot(tl.load(_tile(q, 64, 64, (64, 1))), tl.load(_tile(k, 64, 64, (1, 64))))
    weights = (scores == tl.max(scores, axis=1)[:, None]).to(v.dtype.element_ty)
    tl.store(_tile(out, 64, 64, (64, 1)), tl.dot(weights, tl.load(_tile(v, 64, 64, (64, 1)))))


@pytest.mark.parametrize("tile", TILES)
def test_a_product_is_reduced_and_multiplied_again(tile):
    (q, k, v), out = whole(3, 64, 64, dtype=F16), torch.empty(64, 64)
    _chained[(1,)](q, k, v, out, matrix_instr_nonkdim=tile)
    scores = q.float() @ k.float().T
    assert torch.equal(out, (scores == scores.amax(1, keepdim=True)).float() @ v.float())


@triton.jit
def _reduce(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tile = tl.load(_tile(x, ROWS, COLUMNS, (COLUMNS, 1)))
    tl.store(out[0] + tl.arange(0, COLUMNS), tl.sum(tile, axis=0))
    tl.store(out[1] + tl.arange(0, ROWS), tl.max(tile, axis=1))
    tl.store(out[2] + tl.arange(0, ROWS), tl.argmin(tile, axis=1))
    tl.store(_tile(out[3], ROWS, COLUMNS, (COLUMNS, 1)), tl.cumsum(tile, axis=1))


@pytest.mark.parametrize("dtype", [F32, torch.int64])
@pytest.mark.parametrize("shape", [(2, 1024), (16, 64), (64, 8)], ids=str)
def test_reductions_and_scans(shape, dtype):
    x = torch.randint(-999, 1000, shape).to(dtype)
    expected = (x.sum(0), x.amax(1), x.argmin(1), x.cumsum(1))
    out = tuple(map(torch.empty_like, expected))
    _reduce[(1,)](x, out, *shape)
    torch.testing.assert_close(out, expected, rtol=0, atol=0)


@triton.jit
def _transpose(x, out, N: tl.constexpr):
    tl.store(_tile(out, N, N, (N, 1)), tl.load(_tile(x, N, N, (N, 1))).T)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
@pytest.mark.parametrize(("size", "waves"), [(16, 1), (64, 4)])
def test_a_transpose(dtype, size, waves):
    x = torch.randperm(size * size).view(size, size).to(dtype)
    out = torch.empty_like(x)
    _transpose[(1,)](x, out, size, num_warps=waves)
    assert torch.equal(out, x.T)


@triton.jit
def _sort_and_count(x, ordered, counts):
    values = tl.load(x + tl.arange(0, 512))
    tl.store(ordered + tl.arange(0, 512), tl.sort(values))
    tl.store(counts + tl.arange(0, 64), tl.histogram(values, 64))


def test_a_sort_and_a_histogram():
    x = torch.randint(64, (512,), dtype=torch.int32)
    ordered, counts = torch.empty_like(x), torch.empty(64, dtype=torch.int32)
    _sort_and_count[(1,)](x, ordered, counts)
    assert torch.equal(ordered, x.sort().values)
    assert torch.equal(counts, x.bincount(minlength=64).int())


@triton.jit
def _convert(x, out, N: tl.constexpr):
    index = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + index, tl.load(x + index).to(out.dtype.element_ty))


@pytest.mark.parametrize("wide", [F32, F16, BF16])
def test_every_fp8_code_is_widened(chip, wide):
    codes = torch.arange(2048).to(torch.uint8).view(chip.device.native_fp8.dtype)
    out = torch.empty(2048, dtype=wide)
    binary = _convert[(1,)](codes, out, 2048)
    torch.testing.assert_close(out, codes.to(wide), rtol=0, atol=0, equal_nan=True)
    assert uses(binary, "llvm.amdgcn.cvt.")


@pytest.mark.parametrize("narrow", [F16, BF16])
def test_floats_of_every_size_are_rounded_to_nearest_even(narrow):
    x = torch.randint(-(2**19), 2**19, (8192,), dtype=torch.int32).mul(2**12).view(F32)
    out = torch.empty(8192, dtype=narrow)
    _convert[(8,)](x, out, 1024)
    torch.testing.assert_close(out, x.to(narrow), rtol=0, atol=0, equal_nan=True)


@triton.jit
def _functions(x, out):
    index = tl.arange(0, 256)
    value = tl.load(x + index)
    tl.store(out + index, tl.exp2(value))
    tl.store(out + 256 + index, tl.log2(value))
    tl.store(out + 512 + index, tl.sqrt(value))
    tl.store(out + 768 + index, tl.rsqrt(value))


def test_transcendental_functions():
    x, out = torch.rand(256) * 20, torch.empty(4, 256)
    _functions[(1,)](x, out)
    expected = torch.stack([x.exp2(), x.log2(), x.sqrt(), x.rsqrt()])
    torch.testing.assert_close(out, expected, rtol=2**-22, atol=0)


@triton.jit
def _extremes(x, out):
    a, b = tl.load(x + tl.arange(0, 4)), tl.load(x + (tl.arange(0, 4) ^ 1))
    tl.store(out + tl.arange(0, 4), tl.maximum(a, b))
    tl.store(out + tl.arange(4, 8), tl.minimum(a, b))


def test_extremes_order_the_zeros_and_pass_over_nan():
    """Otherwise the lanes of a reduction would not all get the same bits."""
    out = torch.empty(8)
    _extremes[(1,)](torch.tensor([0.0, -0.0, torch.nan, 2.0]), out)
    assert str(out.tolist()) == "[0.0, 0.0, 2.0, 2.0, -0.0, -0.0, 2.0, 2.0]"


@triton.jit
def _masked_copy(x, out, counter, length):
    program = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    program = program * tl.num_programs(0) + tl.program_id(0)
    index = program * 256 + tl.arange(0, 256)
    tl.store(out + index, tl.load(x + index, index < length, other=-1), index < length + 3)
    tl.atomic_add(counter, program)


@pytest.mark.parametrize("storage", [1000, 2**29], ids=["buffer", "pointer"])
def test_masks_grids_and_atomics(storage):
    """In a storage of 2 GiB or more, Triton gives up buffer loads for 64-bit pointers."""
    x, counter = torch.empty(storage, dtype=torch.int32)[-1000:], torch.zeros(1, dtype=torch.int32)
    out = torch.zeros(1004, dtype=torch.int32)
    binary = _masked_copy[(3, 2, 2)](x.copy_(torch.arange(1000)), out, counter, 1000)
    assert out.tolist() == [*range(1000), -1, -1, -1, 0]
    assert counter == sum(range(12))
    assert uses(binary, "buffer.load") == (storage == 1000)
