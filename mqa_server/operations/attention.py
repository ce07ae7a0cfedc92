"""The attention family: KV caches and Attend."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, get_args

import torch

import mqa_kernels
from mqa_kernels import AttentionKernel, InvalidArgument, KVCache, KVLayout, Scoring
from mqa_kernels.attention.attend import check_attention_queries
from mqa_kernels.attention.plan import MAX_GROUP, suits_paged_decode
from mqa_kernels.attention.write import check_descales, check_kv
from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.conformance.attention.variants import (
    AttentionVariant,
    KVWriteVariant,
    QuantizedKVWriteVariant,
)
from mqa_kernels.conformance.placement import Placement
from mqa_kernels.formats.floats import dtype_named
from mqa_kernels.formats.kv_layout import KVOrder, default_block_size
from mqa_kernels.softmax.results import output_dtype
from mqa_server.caches.spec import Spec
from mqa_server.engine.job import Inputs, Job
from mqa_server.engine.staging import Bytes, TensorType
from mqa_server.operations.call import Call, Resources, per_head_bytes, scalars_bytes, scalars_type
from mqa_server.operations.family import CallShape, Family, FloatName, FP8Name, KernelOperation
from mqa_server.operations.kernel_call import KernelCall

KVDtype = Literal["bfloat16", "float16", FP8Name]

_PER_HEAD = ("sinks", "alibi_slopes")


@dataclass(frozen=True, kw_only=True)
class KVSpec(Spec):
    kind = "kv"
    noun = "a KV cache"

    dtype: KVDtype = "bfloat16"
    layout: KVOrder = "plain"
    kv_heads: int
    head_dim: int
    block_size: int | None = None
    token_scales: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_size", self.block_layout.block_size)

    @cached_property
    def block_layout(self) -> KVLayout:
        check_choice("dtype", self.dtype, get_args(KVDtype))
        dtype = dtype_named(self.dtype)
        return KVLayout(
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            block_size=default_block_size(dtype) if self.block_size is None else self.block_size,
            dtype=dtype,
            order=self.layout,
            token_scales=self.token_scales,
        )

    @property
    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("keys", "values"), (self.kv_heads, self.head_dim))

    @property
    def descale_names(self) -> tuple[str, ...]:
        return ("k_descale", "v_descale") if self.block_layout.fp8 else ()

    def wrap(self, blocks: torch.Tensor) -> KVCache:
        return KVCache.from_blocks(self.block_layout, blocks)


@dataclass(frozen=True)
class Attend(KernelOperation):
    answer = "output"
    tolerance = 1e-2
    schedules = ("balanced",)

    kernel: AttentionKernel | None = None
    window: int | None = None
    return_lse: bool = False

    @classmethod
    def to_warm(cls, call: Call) -> Iterable[Call]:
        return [replace(call, operation=cls(kernel)) for kernel in get_args(AttentionKernel)]

    def prepare(self, call: Call, server: Resources) -> Job:
        checked = KernelCall(call, FAMILY, server)
        q, heads, layout = checked.q, checked.heads, checked.cache.layout
        results = {"output": TensorType(output_dtype(q), tuple(q.shape))}
        if self.return_lse:
            results["lse"] = TensorType(torch.float32, (len(q), heads))
        server.limits.check_reply(sum(kind.nbytes for kind in results.values()))
        kernel = self.kernel or server.decode_kernel
        if self.kernel is None and kernel != "unified":
            kernel = kernel if suits_paged_decode(checked.rows, heads, layout) else "unified"
        sinks, slopes = (call.meta(name) if name in call.tensors else None for name in _PER_HEAD)
        variant = AttentionVariant(
            layout=layout,
            placement=checked.placement,
            heads=heads,
            kernel=kernel,
            q=q.dtype,
            sinks=None if sinks is None else sinks.dtype,
            alibi_slopes=None if slopes is None else slopes.dtype,
            softcap="softcap" in call.scalars,
        )
        plan = checked.plan(
            mqa_kernels.plan_attention, variant, self.window, window=self.window, kernel=kernel
        )
        server.limits.check_scratch(plan.scratch_bytes)
        check_attention_queries(q, plan, Scoring(sinks=sinks, alibi_slopes=slopes))
        per_head = {name: call.tensors[name].type for name in _PER_HEAD if name in call.tensors}
        return checked.job(
            plan,
            partial(self.run, variant.softcap),
            results,
            lambda found: {name: found[name] for name in results} | {"kernel": kernel},
            # The server's choice of kernel depends on the step.
            may_follow=kernel == (self.kernel or server.decode_kernel),
            layer_types={"scoring": scalars_type(3), **per_head},
            layer_data=partial(_scoring_data, layout),
        )

    def run(self, has_softcap: bool, inputs: Inputs) -> dict[str, torch.Tensor]:
        (cache, plan, _), tensors, pause = inputs.own, inputs.tensors, inputs.pause
        score_scale, v_descale, softcap = tensors["scoring"][:, 0]
        scoring = Scoring(
            softmax_scale=1.0,
            q_descale=score_scale,
            v_descale=v_descale,
            softcap=softcap if has_softcap else 0.0,
            sinks=tensors.get("sinks"),
            alibi_slopes=tensors.get("alibi_slopes"),
        )
        output, lse = mqa_kernels.attend(tensors["q"], cache, plan, scoring, between_runs=pause)
        return {"output": output, "lse": lse} if self.return_lse else {"output": output}


def _scoring_data(layout: KVLayout, call: Call) -> dict[str, Bytes]:
    scoring = Scoring(**call.scalars)  # type: ignore[arg-type]
    scoring.check(heads=0)
    scalars = call.scalars.get("v_descale", 1.0), call.scalars.get("softcap", 0.0)
    data = {"scoring": scalars_bytes(float(scoring.score_scale(layout.head_dim)), *scalars)}
    return data | {name: per_head_bytes(call, name) for name in _PER_HEAD if name in call.tensors}


def _prepare_write(
    call: Call, spec: KVSpec, placement: Placement, tokens: int, server: Resources
) -> Job:
    keys, values, layout = call.meta("keys"), call.meta("values"), spec.block_layout
    if "kv_descale" in call.scalars:
        raise InvalidArgument("kv_descale is set; it is for latent caches, and this is a KV cache")
    check_kv(layout, keys, values, tokens)
    variant = KVWriteVariant(
        layout=layout, placement=placement, keys=keys.dtype, values=values.dtype
    )
    backend, self_checks = server.backends.choose(variant, call.execution.backend)

    def descale_data(call: Call) -> dict[str, Bytes]:
        descales = [call.scalars.get(name, 1.0) for name in ("k_descale", "v_descale")]
        check_descales(layout, *descales)
        return {"descales": scalars_bytes(*descales)}

    def run(inputs: Inputs) -> None:
        (cache, _, slots), new = inputs.own, inputs.tensors
        k, v = new["descales"][:, 0] if layout.fp8 else (1.0, 1.0)
        mqa_kernels.write_kv(
            cache, new["keys"], new["values"], slots, k_descale=k, v_descale=v, backend=backend
        )

    types = {name: call.tensors[name].type for name in spec.token_shapes}
    return Job(
        description=f"{backend} on {variant}",
        run=run,
        tensors=types | {"descales": scalars_type(2)},
        layer_data=descale_data,
        checked=frozenset({"descales"}),
        self_checks=self_checks,
        part_backends=frozenset({backend}),
    )


def _row_types(spec: KVSpec, shape: CallShape) -> dict[str, TensorType]:
    kv_heads = spec.kv_heads
    heads = check_int("heads", shape.heads, kv_heads, MAX_GROUP * kv_heads, multiple_of=kv_heads)
    check_choice("q_dtype", shape.q_dtype, (*get_args(FloatName), *get_args(FP8Name)))
    per_head = [
        name for name, has in zip(_PER_HEAD, (shape.sinks, shape.alibi), strict=True) if has
    ]
    return {
        "q": TensorType(dtype_named(shape.q_dtype), (1, heads, spec.head_dim)),
        **dict.fromkeys(per_head, TensorType(torch.float32, (heads,))),
    }


FAMILY = Family(
    spec=KVSpec,
    operations=(Attend,),
    prepare_write=_prepare_write,
    quantized_write=QuantizedKVWriteVariant,
    shape_options=("sinks", "softcap", "alibi"),
    row_types=_row_types,
    usual_spec={"kv_heads": 8, "head_dim": 64},
)
