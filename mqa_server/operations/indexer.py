"""The indexer family: index caches, Logits and Select."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, get_args

import torch

import mqa_kernels
from mqa_kernels import MAX_K, IndexCache, IndexLayout, InvalidArgument
from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.conformance.indexer.variants import (
    IndexerVariant,
    IndexWriteVariant,
    QuantizedIndexWriteVariant,
)
from mqa_kernels.conformance.placement import Placement
from mqa_kernels.formats.floats import dtype_named
from mqa_kernels.formats.index_layout import IndexFormat
from mqa_kernels.indexer.logits import check_index_queries
from mqa_kernels.indexer.plan import MAX_HEADS
from mqa_kernels.indexer.select import least_scratch_bytes
from mqa_kernels.indexer.write import KeyScales, check_index_keys, check_key_scales
from mqa_server.caches.spec import Spec
from mqa_server.engine.job import Inputs, Job, Results
from mqa_server.engine.staging import TensorType
from mqa_server.operations.call import Call, Resources
from mqa_server.operations.family import CallShape, Family, FloatName, FP8Name, KernelOperation
from mqa_server.operations.kernel_call import KernelCall


@dataclass(frozen=True, kw_only=True)
class IndexSpec(Spec):
    kind = "index"
    noun = "an index cache"

    format: IndexFormat = "fp8_e4m3fn"
    layout: Literal["plain", "shuffled"] = "plain"
    head_dim: int = 128
    block_size: int = 64
    key_scales: KeyScales = field(default="pow2", compare=False)

    @cached_property
    def block_layout(self) -> IndexLayout:
        check_choice("the layout of an index cache", self.layout, ("plain", "shuffled"))
        layout = IndexLayout(
            format=self.format,
            head_dim=self.head_dim,
            block_size=self.block_size,
            shuffled=self.layout == "shuffled",
        )
        check_key_scales(layout, self.key_scales)
        return layout

    @property
    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"keys": (self.head_dim,)}

    @property
    def needs_unsigned_scales(self) -> bool:
        """The kernels apply a scale after the ReLU. Those of FP4 have no sign."""
        return not self.block_layout.fp4

    def wrap(self, blocks: torch.Tensor) -> IndexCache:
        return IndexCache.from_blocks(self.block_layout, blocks)

    def with_layout(self, layout: str) -> Spec:
        return replace(self, layout=layout)  # type: ignore[arg-type]

    def reorders_to(self, other: Spec) -> bool:
        return other.byte_format | {"layout": self.layout} == self.byte_format

    def reorder(self, blocks: torch.Tensor, target: Spec) -> torch.Tensor:
        if self == target:
            return blocks
        return mqa_kernels.reorder_blocks(blocks, self.block_layout, target.block_layout)

    @classmethod
    def from_contiguous(cls, keys: torch.Tensor, scales: torch.Tensor) -> tuple[Spec, IndexCache]:
        cache = IndexCache.contiguous(keys, scales)
        layout = cache.layout
        spec = cls(format=layout.format, head_dim=layout.head_dim, block_size=layout.block_size)
        return spec, cache


@dataclass(frozen=True)
class Logits(KernelOperation):
    answer = "logits"
    schedules = ("balanced", "legacy")

    width: int | None = None

    def prepare(self, call: Call, server: Resources) -> Job:
        checked, variant = _check_queries(call, server)
        width = checked.contiguous_keys if self.width is None else self.width
        server.limits.check_reply(4 * len(checked.rows) * (width or checked.rows.longest))
        plan = checked.plan(mqa_kernels.plan_logits, variant, width=width)

        def trim(results: Results) -> Results:
            """A graph's plan is padded, and so are its logits."""
            return {"logits": results["logits"][:, : plan.width]}

        padded = TensorType(torch.float32, (plan.num_rows, plan.spec.padded().width))
        return checked.job(
            plan, self.run, {"logits": padded}, trim, may_follow=self.width is not None
        )

    def run(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        (cache, plan, _), tensors, pause = inputs.own, inputs.tensors, inputs.pause
        q, weights, scales = tensors["q"], tensors["weights"], tensors.get("q_scales")
        logits = mqa_kernels.mqa_logits(
            q, weights, cache, plan, q_scales=scales, between_runs=pause
        )
        return {"logits": logits}


@dataclass(frozen=True)
class Select(KernelOperation):
    answer = "indices"
    schedules = ("balanced", "legacy")

    k: int = 0
    return_scores: bool = False
    return_slots: bool = False

    @classmethod
    def to_warm(cls, call: Call) -> list[Call]:
        return [replace(call, operation=cls(k=1))]

    @property
    def wanted(self) -> list[str]:
        return ["indices"] + ["scores"] * self.return_scores + ["slots"] * self.return_slots

    def prepare(self, call: Call, server: Resources) -> Job:
        checked, variant = _check_queries(call, server)
        k, limits = check_int("k", self.k, 1, MAX_K), server.limits
        limits.check_reply(4 * len(checked.rows) * k * len(self.wanted))
        limits.check_scratch(least_scratch_bytes(checked.rows.longest, k, server.device))
        plan = checked.plan(
            mqa_kernels.plan_select, variant, k=k, scratch_bytes=limits.max_scratch_bytes
        )
        results = {
            name: TensorType(torch.float32 if name == "scores" else torch.int32, (plan.num_rows, k))
            for name in self.wanted
        }
        return checked.job(plan, self.run, results, count_nans)

    def run(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        (cache, plan, _), tensors, pause = inputs.own, inputs.tensors, inputs.pause
        selection = mqa_kernels.select(
            tensors["q"],
            tensors["weights"],
            cache,
            plan,
            q_scales=tensors.get("q_scales"),
            return_slots=self.return_slots,
            between_groups=pause,
        )
        return {name: getattr(selection, name) for name in (*self.wanted, "nan_counts")}


def count_nans(results: Results) -> Results:
    results["nan_count"] = int(results.pop("nan_counts").sum())
    return results


def _check_queries(call: Call, server: Resources) -> tuple[KernelCall, IndexerVariant]:
    checked = KernelCall(call, FAMILY, server)
    q, weights, layout = checked.q, call.meta("weights"), checked.cache.layout
    scales = call.meta("q_scales") if "q_scales" in call.tensors else None
    check_index_queries(q, scales, weights, layout, len(checked.rows), checked.heads)
    variant = IndexerVariant(
        layout=layout,
        placement=checked.placement,
        heads=checked.heads,
        q=q.dtype,
        weights=weights.dtype,
        q_scales=scales is not None,
    )
    return checked, variant


def _prepare_write(
    call: Call, spec: IndexSpec, placement: Placement, tokens: int, server: Resources
) -> Job:
    keys, layout, scales = call.meta("keys"), spec.block_layout, spec.key_scales
    if "values" in call.tensors or any(descale != 1 for descale in call.scalars.values()):
        raise InvalidArgument("values and descales are for KV caches; this is an index cache")
    check_index_keys(layout, keys, tokens)
    variant = IndexWriteVariant(
        layout=layout, placement=placement, keys=keys.dtype, key_scales=scales
    )
    backend, self_checks = server.backends.choose(variant, call.execution.backend)

    def run(inputs: Inputs) -> None:
        cache, _, slots = inputs.own
        mqa_kernels.write_index_keys(
            cache, inputs.tensors["keys"], slots, key_scales=scales, backend=backend
        )

    return Job(
        description=f"{backend} on {variant}",
        run=run,
        tensors={"keys": call.tensors["keys"].type},
        self_checks=self_checks,
        part_backends=frozenset({backend}),
    )


def _row_types(spec: IndexSpec, shape: CallShape) -> dict[str, TensorType]:
    layout, floats = spec.block_layout, get_args(FloatName)
    heads = check_int("heads", shape.heads, 1, MAX_HEADS)
    check_choice(
        "q_dtype", shape.q_dtype, (*floats, *(["uint8"] if layout.fp4 else get_args(FP8Name)))
    )
    check_choice("weights_dtype", weights := shape.weights_dtype or "float32", floats)
    is_quantised = shape.q_dtype not in floats
    if shape.q_scales and not is_quantised:
        raise InvalidArgument("q_scales is set; it is for quantised queries, and these are floats")
    size = layout.key_bytes if is_quantised else layout.head_dim
    types = {
        "q": TensorType(dtype_named(shape.q_dtype), (1, heads, size)),
        "weights": TensorType(dtype_named(weights), (1, heads)),
    }
    if is_quantised and layout.fp4:
        types["q_scales"] = TensorType(torch.uint8, (1, heads, 4))
    elif shape.q_scales:
        types["q_scales"] = TensorType(torch.float32, (1, heads))
    return types


FAMILY = Family(
    spec=IndexSpec,
    operations=(Logits, Select),
    prepare_write=_prepare_write,
    quantized_write=QuantizedIndexWriteVariant,
    shape_options=("weights_dtype", "q_scales"),
    row_types=_row_types,
    usual_spec={},
)
