"""Latent caches, and writes to them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, get_args

import torch

import mqa_kernels
from mqa_kernels import InvalidArgument, LatentCache, LatentLayout
from mqa_kernels.checks import check_choice, check_float, check_int
from mqa_kernels.conformance.latent.writes import LatentWriteVariant, QuantizedLatentWriteVariant
from mqa_kernels.conformance.placement import Placement
from mqa_kernels.formats.floats import dtype_named
from mqa_kernels.latent.plan import MAX_HEADS
from mqa_kernels.latent.write import check_latent_keys
from mqa_server.caches.spec import Spec
from mqa_server.engine.job import Inputs, Job
from mqa_server.engine.staging import TensorType
from mqa_server.operations.call import Call, Resources, scalars_bytes, scalars_type
from mqa_server.operations.family import CallShape, Family, FloatName, FP8Name

LatentFormat: TypeAlias = Literal[
    "bfloat16", "fp8_e4m3fn", "fp8_e4m3fnuz", "fp8_656", "bfloat16_512", "fp8_584", "fp8_584_fnuz"
]


@dataclass(frozen=True, kw_only=True)
class LatentSpec(Spec):
    kind = "latent"
    noun = "a latent cache"

    format: LatentFormat = "bfloat16"
    block_size: int = 64

    @cached_property
    def block_layout(self) -> LatentLayout:
        check_choice("format", self.format, get_args(LatentFormat))
        return LatentLayout(format=self.format, block_size=self.block_size)

    @property
    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"keys": (self.block_layout.head_dim,)}

    @property
    def descale_names(self) -> tuple[str, ...]:
        return ("kv_descale",) if self.block_layout.takes_descale else ()

    def wrap(self, blocks: torch.Tensor) -> LatentCache:
        return LatentCache.from_blocks(self.block_layout, blocks)


def kv_descale_of(call: Call, layout: LatentLayout) -> float:
    check_float("kv_descale", descale := call.scalars.get("kv_descale", 1.0))
    if descale != 1 and not layout.takes_descale:
        raise InvalidArgument(f"kv_descale is {descale}; a {layout.format} cache needs 1")
    return descale


def _prepare_write(
    call: Call, spec: LatentSpec, placement: Placement, tokens: int, server: Resources
) -> Job:
    keys, layout = call.meta("keys"), spec.block_layout
    if others := {"values", "k_descale", "v_descale"} & {*call.tensors, *call.scalars}:
        raise InvalidArgument(f"{min(others)} is set; it is for KV caches, not latent ones")
    check_latent_keys(layout, keys, tokens)
    variant = LatentWriteVariant(layout=layout, placement=placement, keys=keys.dtype)
    backend, self_checks = server.backends.choose(variant, call.execution.backend)

    def run(inputs: Inputs) -> None:
        (cache, _, slots), new = inputs.own, inputs.tensors
        descale = new["descale"][0, 0] if layout.takes_descale else 1.0
        mqa_kernels.write_latent(cache, new["keys"], slots, kv_descale=descale, backend=backend)

    return Job(
        description=f"{backend} on {variant}",
        run=run,
        tensors={"keys": call.tensors["keys"].type, "descale": scalars_type(1)},
        layer_data=lambda call: {"descale": scalars_bytes(kv_descale_of(call, layout))},
        checked=frozenset({"descale"}),
        self_checks=self_checks,
        part_backends=frozenset({backend}),
    )


def _row_types(spec: LatentSpec, shape: CallShape) -> dict[str, TensorType]:
    heads = check_int("heads", shape.heads, 1, MAX_HEADS)
    check_choice("q_dtype", shape.q_dtype, (*get_args(FloatName), *get_args(FP8Name)))
    q = TensorType(dtype_named(shape.q_dtype), (1, heads, spec.block_layout.head_dim))
    return {"q": q} | ({"sinks": TensorType(torch.float32, (heads,))} if shape.sinks else {})


FAMILY = Family(
    spec=LatentSpec,
    operations=(),
    prepare_write=_prepare_write,
    quantized_write=QuantizedLatentWriteVariant,
    shape_options=("sinks",),
    row_types=_row_types,
    usual_spec={},
)
"""All but the operations, which need the rest of it."""
