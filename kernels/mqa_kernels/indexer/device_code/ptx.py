"""What radix select needs of an NVIDIA GPU, and Triton has no words for.

A tensor here has one element for each thread. An address is of shared memory, in bytes, and words
are int32. Nothing here waits for other warps: callers place the barriers.
"""

import triton
import triton.language as tl


@triton.jit
def _word(CODE: tl.constexpr, CONSTRAINTS: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    """Triton wants a result even of code that has none."""
    return tl.inline_asm_elementwise(CODE, CONSTRAINTS, operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def reserve(BYTES: tl.constexpr) -> tl.tensor:
    """The address of new shared memory. With Triton's own, a program may have 48 KiB."""
    CODE: tl.constexpr = f"{{ .shared .align 16 .b8 own[{BYTES}]; mov.u32 $0, own; }}"
    return _word(CODE, "=r", ())


@triton.jit
def load(address: tl.tensor) -> tl.tensor:
    return _word("ld.shared.b32 $0, [$1];", "=r,r", (address,))


@triton.jit
def load_four(address: tl.tensor) -> tl.tuple:
    CODE: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(
        CODE, "=r,=r,=r,=r,r", [address], (tl.int32, tl.int32, tl.int32, tl.int32), False, pack=1
    )


@triton.jit
def store(address: tl.tensor, word: tl.tensor, wanted: tl.tensor) -> None:
    CODE: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; }"
    _word(CODE, "=r,r,r,r", (address, word, wanted.to(tl.int32)))


@triton.jit
def store_byte(address: tl.tensor, word: tl.tensor) -> None:
    _word("st.shared.b8 [$1], $2;", "=r,r,r", (address, word))


@triton.jit
def clear_four(address: tl.tensor) -> None:
    _word("st.shared.v4.b32 [$1], {0, 0, 0, 0};", "=r,r", (address,))


@triton.jit
def increment(address: tl.tensor) -> None:
    _word("red.shared.add.u32 [$1], 1;", "=r,r", (address,))


@triton.jit
def store_set_bits(stop: tl.tensor, bits: tl.tensor, first: tl.tensor) -> None:
    """Stores `first + i` for each set bit i, ascending, in the words that end at `stop`."""
    CODE: tl.constexpr = """{
        .reg .pred p; .reg .b32 at, left, i, bit;
        mov.b32 at, $1; mov.b32 left, $2;
        setp.eq.b32 p, left, 0; @p bra done;
    more:
        bfind.u32 i, left; shl.b32 bit, 1, i; xor.b32 left, left, bit;
        add.s32 i, i, $3; sub.s32 at, at, 4; st.shared.b32 [at], i;
        setp.ne.b32 p, left, 0; @p bra more;
    done:
        bar.warp.sync -1;
    }"""
    _word(CODE, "=r,r,r,r", (stop, bits, first))


@triton.jit
def bits_of_sum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The adder gives every NaN as 0x7FFFFFFF, and -0 + 0 as 0."""
    return _word("add.f32 $0, $1, $2;", "=r,r,r", (a, b))


@triton.jit
def reaches(score: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """1.0 or 0.0, in one instruction."""
    bits = _word("set.ge.f32.f32 $0, $1, $2;", "=r,r,r", (score, bound))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    return _word("popc.b32 $0, $1;", "=r,r", (word,))


@triton.jit
def ballot(flag: tl.tensor) -> tl.tensor:
    """A bit for each lane of the warp."""
    CODE: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    return _word(CODE, "=r,r", (flag.to(tl.int32),))


@triton.jit
def warp_sum(word: tl.tensor) -> tl.tensor:
    return _word("redux.sync.add.s32 $0, $1, -1;", "=r,r", (word,))


@triton.jit
def warp_cumsum(word: tl.tensor) -> tl.tensor:
    CODE: tl.constexpr = """{
        .reg .pred p; .reg .b32 below;
        shfl.sync.up.b32 below|p, $1, $2, 0, -1; mov.b32 $0, $1; @p add.s32 $0, $0, below;
    }"""
    for i in tl.static_range(5):
        word = _word(CODE, "=r,r,r", (word, tl.full([], 1 << i, tl.int32)))
    return word
