"""A tile of keys on its way to shared memory, in strips of 64 elements.

A strip has one type and one scale for each key, in every format. It is converted once, for both
products and all heads. Until then it is held as 32-bit words, which take the fewest registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mqa_kernels.device_code.floats import fp8_to_half
from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.device_code.gluon_words import unpack
from mqa_kernels.latent.device_code.keys import (
    as_operand,
    codes_at,
    find_keys,
    load_scales,
    rope_at,
    scale_values,
)

LOWER_STRIPS = gl.constexpr(4)
"""A key's two halves are asked for apart. A warp can wait for only a few groups of loads apart."""


@gluon.jit
def find_tile(
    keys: gl.tuple,
    tile: gl.tensor,
    LAYOUT: gl.constexpr,
    SOURCE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """The block and the token of each key. A tile past the program's last has none."""
    member = gl.arange(0, CONFIG.tile, gl.SliceLayout(1, LAYOUT))
    block, token = find_keys(keys, keys.first + tile * CONFIG.tile, member, SOURCE)
    return gl.where(tile < keys.tiles, block, -1), token


@gluon.jit
def _words(
    cache: gl.tuple, found: gl.tuple, STRIP: gl.constexpr, CACHE: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """Pointers to the words of a strip."""
    block, token = found[0][:, None], found[1][:, None]
    if CACHE.code_count > STRIP * 64:
        start = codes_at(cache, block, token, CACHE) + STRIP * 64
    else:
        start = rope_at(cache, block, token, CACHE)
    WORDS: gl.constexpr = 2 * start.dtype.element_ty.primitive_bitwidth
    return start.to(gl.pointer_type(gl.int32)) + axes(CONFIG.tile, WORDS, CONFIG.layouts.loaded)[1]


@gluon.jit
def load_strips(
    cache: gl.tuple,
    found: gl.tuple,
    FIRST: gl.constexpr,
    STOP: gl.constexpr,
    CACHE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Each strip's words and any scales. A key that does not exist is zeros."""
    strips: gl.tuple = ()
    for i in gl.static_range(FIRST, STOP):
        words = gl.load(_words(cache, found, i, CACHE, CONFIG), found[0][:, None] >= 0, 0)
        if CACHE.group == 0 or i * 64 >= CACHE.code_count:
            strips += ((words,),)
        elif i * 64 % CACHE.group > 0:
            strips += ((words, strips[i - FIRST - 1][1]),)
        else:
            strips += ((words, load_scales(cache, found, i * 64 // CACHE.group, CACHE)),)
    return strips


@gluon.jit
def replace_strips(
    strips: gl.tuple,
    targets: gl.tuple,
    cache: gl.tuple,
    ahead: gl.tuple,
    FIRST: gl.constexpr,
    CACHE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Stores the strips from `FIRST` on, and loads those of the tile `ahead` in their place."""
    for i in gl.static_range(len(strips)):
        targets[i].store(decode_strip(strips[i], cache, FIRST + i, CACHE, CONFIG))
    return load_strips(cache, ahead, FIRST, FIRST + len(strips), CACHE, CONFIG)


@gluon.jit
def decode_strip(
    strip: gl.tuple, cache: gl.tuple, STRIP: gl.constexpr, CACHE: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    if CACHE.code_count <= STRIP * 64:
        values = unpack(strip[0], gl.bfloat16)
    elif CACHE.is_native and CONFIG.layouts.arch.name == "sm_90":
        values = _widen_on_hopper(strip[0])
    else:
        values = unpack(strip[0], cache.codes.dtype.element_ty)
        if CACHE.fp8 is not None and not CACHE.is_native:
            FORMAT: gl.constexpr = CACHE.fp8
            values = fp8_to_half(values, FORMAT)
    if len(strip) > 1:
        BY_KEY: gl.constexpr = gl.SliceLayout(1, values.type.layout)
        scales = gl.convert_layout(scale_values(strip[1]), BY_KEY, assert_trivial=True)
        values = values.to(gl.float32) * scales[:, None]
    return as_operand(values, cache, CACHE, CONFIG)


@gluon.jit
def _widen_on_hopper(words: gl.tensor) -> gl.tensor:
    """e4m3fn to float16. The compiler would take each word apart, and join its pairs again."""
    low, high = gl.inline_asm_elementwise(
        "{ .reg .b16 a, b; mov.b32 {a, b}, $2; "
        "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
        "=r,=r,r", [words], (gl.int32, gl.int32), is_pure=True, pack=1,
    )  # fmt: skip
    return unpack(gl.join(low, high).reshape(words.shape[0], 2 * words.shape[1]), gl.float16)
