"""Calls of the latent writers. Each takes its own way through a kernel, so each is a case."""

from dataclasses import dataclass

import torch

import mqa_kernels as mqa
from mqa_kernels import aiter
from mqa_kernels.formats.index_layout import ELEMENTS
from tests.compile.calls import Call, _element, _pool

SLOTS = mqa.DeviceSlots(torch.zeros(2, dtype=torch.int64))


def _halves(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16)


def _rotation(tables: bool, is_neox: bool = False) -> mqa.Rotation:
    angles = {"cos": _halves(2, 32), "sin": _halves(2, 32)}  # Triton specialises a last row of 1.
    angles = angles if tables else {"frequencies": torch.empty(32)}
    return mqa.Rotation(SLOTS.slots.int(), **angles, is_neox=is_neox)


def _latent_cache(format: str, huge: bool) -> mqa.LatentCache:
    layout = mqa.LatentLayout(format=format)
    return mqa.LatentCache.from_blocks(layout, _pool(layout, huge))


class WriterCall(Call):
    pass


@dataclass(frozen=True)
class LatentWrite(WriterCall):
    format: str
    rotates: bool = False
    huge: bool = False

    def __call__(self) -> None:
        cache = _latent_cache(self.format, self.huge)
        keys = _halves(2, cache.layout.head_dim)
        steps = {"norm": mqa.RMSNorm(keys[0]), "rotation": _rotation(False)}
        mqa.write_latent(cache, keys, SLOTS, **steps if self.rotates else {})


@dataclass(frozen=True)
class Rotate(WriterCall):
    head_dim: int
    tables: bool = False
    norm: bool = False
    hadamard: bool = False
    inverse_in_place: bool = False

    def __call__(self) -> None:
        x = _halves(2, 64, self.head_dim)
        mqa.rotate(
            x,
            _rotation(self.tables, is_neox=self.tables),
            norm=mqa.RMSNorm() if self.norm else None,
            inverse=self.inverse_in_place,
            hadamard=self.hadamard,
            out=x if self.inverse_in_place else None,
        )


@dataclass(frozen=True)
class Compress(WriterCall):
    ratio: int
    format: str
    tables: bool = False
    hadamard: bool = False
    huge: bool = False

    def __call__(self) -> None:
        if self.format in ELEMENTS:
            layout = mqa.IndexLayout(format=self.format, shuffled=True)
            cache = mqa.IndexCache.from_blocks(layout, _pool(layout, self.huge))
        else:
            cache = _latent_cache(self.format, self.huge)
        state = mqa.CompressorState.zeros(
            2, self.ratio, cache.layout.head_dim, speculative_tokens=3
        )
        width, weight = state.kv.shape[2], torch.empty(cache.layout.head_dim)
        mqa.compress(
            cache, _halves(2, width), _halves(2, width), SLOTS, ratio=self.ratio, state=state,
            state_slots=SLOTS.slots, rotation=_rotation(self.tables), norm=mqa.RMSNorm(weight),
            ape=torch.empty(self.ratio, width) if self.tables else None, hadamard=self.hadamard,
        )  # fmt: skip


@dataclass(frozen=True)
class FusedWrite(WriterCall):
    element: str
    huge: bool = False

    def __call__(self) -> None:
        dtype = torch.bfloat16 if self.element == "bf16" else _element(self.element).dtype
        cache = torch.empty(2**16 if self.huge else 2, 64, 576, dtype=dtype)
        q, keys, rotation = _halves(2, 16, 576), _halves(2, 576), _rotation(tables=True)
        aiter.fused_qk_rope_concat_and_cache_mla(
            *q.split(512, dim=2), *keys.split(512, dim=1), cache, q.to(dtype), SLOTS.slots,
            *torch.ones(2), SLOTS.slots, rotation.cos, rotation.sin, False, True,
        )  # fmt: skip


@dataclass(frozen=True)
class IndexerInputs(WriterCall):
    is_neox: bool
    scale_fmt: str | None = None

    def __call__(self) -> None:
        dtype, q, rotation = _element("fp8").dtype, _halves(2, 64, 128), _rotation(tables=True)
        aiter.indexer_qk_rope_quant_and_cache(
            q, q.to(dtype), _halves(2, 64), torch.empty(2, 64), _halves(2, 128),
            torch.empty(2, 64, 132, dtype=dtype), SLOTS.slots, *torch.empty(2, 128), SLOTS.slots,
            rotation.cos, rotation.sin, 1e-6, 128, self.scale_fmt, 1.0, True, self.is_neox,
        )  # fmt: skip


WRITER_CALLS = (
    LatentWrite("float16"),
    LatentWrite("fp8_e4m3fnuz", huge=True),
    LatentWrite("fp8_656"),
    LatentWrite("fp8_584", rotates=True, huge=True),
    LatentWrite("fp8_544_fnuz"),
    Rotate(512, norm=True),
    Rotate(512, inverse_in_place=True),
    Rotate(128, tables=True, hadamard=True),
    Compress(4, "fp8_584", tables=True, huge=True),
    Compress(128, "bfloat16_512", tables=True),
    Compress(4, "fp8_e4m3fn"),
    Compress(4, "mxfp4", hadamard=True),
    FusedWrite("bf16"),
    FusedWrite("fp8", huge=True),
    IndexerInputs(is_neox=True, scale_fmt="ue8m0"),
    IndexerInputs(is_neox=False),
)
