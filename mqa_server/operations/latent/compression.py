"""The job of one of V4's compressors."""

from typing import Any, NamedTuple, TypeVar

import torch

import mqa_kernels
from mqa_kernels import InvalidArgument, RMSNorm
from mqa_kernels.checks import FLOAT_DTYPES, check_choice, check_tensor
from mqa_kernels.conformance.latent.transforms import CompressVariant, IndexCompressVariant
from mqa_kernels.conformance.placement import pool_placement
from mqa_kernels.latent.compressor import overlap
from mqa_kernels.planning.slots import slots_tensor
from mqa_server.caches.positions import Continuation, HeldPositions
from mqa_server.caches.registry import Cache
from mqa_server.caches.spec import Spec
from mqa_server.engine.job import CacheUse, Inputs, Job
from mqa_server.operations.call import Call, Resources, Step, required
from mqa_server.operations.compressor import CompressorSpec
from mqa_server.operations.indexer import IndexSpec
from mqa_server.operations.latent.entries import Entries, NewTokens
from mqa_server.operations.latent.window import rotation_of

S = TypeVar("S", bound=Spec)


class CompressorFields(NamedTuple):
    """Their names in the request."""

    cache: str
    state: str
    kv: str
    gates: str
    norm_weight: str


ENTRIES = CompressorFields("entries", "entry_state", "entry_kv", "entry_gates", "entry_norm_weight")
INDEX = CompressorFields("index", "index_state", "index_kv", "index_gates", "index_norm_weight")


def other_cache(
    call: Call, server: Resources, name: str, kind: type[S], head_dim: int
) -> tuple[Cache, S]:
    cache = server.registry.find(required(name, call.other_caches.get(name)))
    if not isinstance(spec := cache.spec, kind):
        raise InvalidArgument(f"{name} is {spec.noun}; it must be {kind.noun}")
    check_choice(f"the head_dim of {name}", spec.block_layout.head_dim, [head_dim])
    return cache, spec


def compressor_job(
    call: Call,
    server: Resources,
    fields: CompressorFields,
    entries: Entries,
    target: Cache,
    read: CacheUse,
    norm_eps: float,
    hadamard: bool = False,
) -> Job:
    """`read` is how the call then reads `target`, which gets the new entries."""
    layout, rows, ratio = target.spec.block_layout, entries.num_rows, entries.ratio
    state, spec = other_cache(call, server, fields.state, CompressorSpec, layout.head_dim)
    check_choice(f"the ratio of {fields.state}", spec.ratio, [ratio])
    kv, gates, weight = map(call.meta, fields[2:])
    check_tensor(fields.kv, kv, (rows, spec.block_layout.width), FLOAT_DTYPES)
    check_tensor(fields.gates, gates, kv.shape, [kv.dtype])
    check_tensor(fields.norm_weight, weight, (layout.head_dim,), [torch.float32])

    options: dict[str, Any] = {}
    if isinstance(target.spec, IndexSpec):
        options = {"hadamard": hadamard, "key_scales": target.spec.key_scales}
    variant = (IndexCompressVariant if options else CompressVariant)(
        layout=layout,
        placement=pool_placement(target.pool, server.device),
        compress_ratio=ratio,
        inputs=kv.dtype,
        speculative_tokens=spec.speculative_tokens,
        **options,
    )
    backend, self_checks = server.backends.choose(variant, call.execution.backend)
    capacity, held = state.num_blocks, state.positions
    assert held is not None

    def run(inputs: Inputs) -> None:
        (cache, _, slots), (rings, _, owners) = (inputs.caches[name] for name in fields[:2])
        kv, gates, weight = (inputs.tensors[name] for name in fields[2:])
        mqa_kernels.compress(
            cache,
            kv,
            gates,
            slots,
            ratio=ratio,
            state=rings.state,
            state_slots=slots_tensor(owners, rings),
            rotation=rotation_of(inputs),
            norm=RMSNorm(weight, norm_eps),
            backend=backend,
            **options,
        )

    def is_repeatable(step: Step) -> bool:
        """More new tokens overwrite rows of the rings that the first of them pools."""
        counts = entries.new_tokens(step, capacity).counts
        return bool(counts.max(initial=0) <= 1 + spec.speculative_tokens)

    def state_use(step: Step) -> CacheUse:
        new = entries.new_tokens(step, capacity)
        return CacheUse(slots=new.state_slots, continuation=_continuation(held, spec, new))

    # The check of a new graph runs its job twice.
    suits_graph = is_repeatable(call.step)

    def following(step: Step) -> CacheUse | None:
        return state_use(step) if is_repeatable(step) == suits_graph else None

    use = state_use(call.step)._replace(following=following)
    slots = target.num_blocks * layout.block_size
    return Job(
        description=f"{backend} on {variant}",
        run=run,
        self_checks=self_checks,
        part_backends=frozenset({backend}),
        uses={fields.cache: entries.writing(read, call.step, slots), fields.state: use},
        signature=suits_graph or None,
    )


def _continuation(held: HeldPositions, spec: CompressorSpec, new: NewTokens) -> Continuation:
    """An entry pools its own group of `ratio` tokens, and at ratio 4 the group before."""
    ratio, length, stops = spec.ratio, spec.block_layout.length, new.starts + new.counts
    first_read = ((new.starts // ratio + 1 - overlap(ratio)) * ratio).clip(0)
    # Of new tokens that would fill the rings, the kernel may leave out the oldest.
    first_kept = stops - length + (new.counts >= length)
    return Continuation(held, new.sequences, new.blocks, first_read, new.starts, stops, first_kept)
