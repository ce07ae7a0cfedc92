"""V4Attend: a whole attention layer of DeepSeek V4, on up to five caches."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import mqa_kernels
from mqa_kernels import MAX_CONTEXT, InvalidArgument, KeyList, SparsePlan
from mqa_kernels.checks import FLOAT_DTYPES, check_choice, check_float, check_int
from mqa_kernels.conformance.latent.variants import SparseVariant
from mqa_kernels.conformance.placement import pool_placement
from mqa_kernels.formats.latent_layout import VALUE_DIM
from mqa_kernels.latent.rotation import HADAMARD_DIM
from mqa_kernels.planning.batch import BatchShape
from mqa_server.engine.job import SELECTION, Inputs, Job
from mqa_server.operations.call import Call, Resources
from mqa_server.operations.compressor import CompressorSpec
from mqa_server.operations.family import KernelOperation
from mqa_server.operations.indexer import IndexSpec, Select, count_nans
from mqa_server.operations.latent.cache import LatentSpec
from mqa_server.operations.latent.call import selected_keys
from mqa_server.operations.latent.compression import ENTRIES, INDEX, compressor_job, other_cache
from mqa_server.operations.latent.entries import Entries
from mqa_server.operations.latent.indices import Listed
from mqa_server.operations.latent.select_attend import INDEX_NAMES, check_index
from mqa_server.operations.latent.window import WindowCall, rotation_of
from mqa_server.operations.parts import joined, part_job

_DEPENDANTS = {
    "entries": (*ENTRIES, "indices", "index"),
    "index": (*INDEX, "index_q", "weights", "k", "hadamard", "return_indices"),
}


@dataclass(frozen=True)
class V4Attend(KernelOperation):
    answer = "output"
    tolerance = 1e-2
    schedules = ("balanced",)

    window: int = 128
    norm_eps: float = 1e-6
    k: int = 0
    hadamard: bool = False
    return_lse: bool = False
    return_indices: bool = False

    @classmethod
    def to_warm(cls, call: Call) -> list[Call]:
        """Its kernels depend on its other caches."""
        return []

    def prepare(self, call: Call, server: Resources) -> Job:
        self._check_fields(call)
        checked = WindowCall(replace(call, appends=True), server, self.return_lse, self.norm_eps)
        if "entries" not in call.other_caches:
            own = checked.attention_job(self._plan(checked, 0), checked.attention(lambda _: None))
            return joined(call, server, [own], own.run)

        cache, spec = other_cache(call, server, "entries", LatentSpec, VALUE_DIM)
        _, state = other_cache(call, server, "entry_state", CompressorSpec, VALUE_DIM)
        entries = Entries(server, len(checked.rows), state.ratio, spec.block_size)
        has_index, listed = "index" in call.other_caches, None
        indexer = self._indexer_jobs(call, server, checked, entries) if has_index else []
        if "indices" in call.tensors:
            listed = Listed.of(call, entries.num_rows, entries.rows)
        # Rounded, so that the steps of a decode keep one graph.
        every = BatchShape.of(checked.rows, checked.layout.block_size, None).max_keys // state.ratio
        count = self.k or (listed.k if listed else every)
        plan = self._plan(
            checked,
            count,
            extra_layout=spec.block_layout,
            extra_placement=pool_placement(cache.pool, server.device),
            extra_is_listed=has_index or listed is not None,
        )
        own = checked.attention_job(plan, checked.attention(partial(_entry_list, listed)), listed)
        read = entries.reading(call, cache, plan)
        compress = compressor_job(call, server, ENTRIES, entries, cache, read, self.norm_eps)
        wanted = {"indices": indexer[0].results["indices"]} if self.return_indices else {}
        checked.check_reply(sum(kind.nbytes for kind in wanted.values()))

        def run(inputs: Inputs) -> dict[str, torch.Tensor]:
            compress.run(inputs)
            if not indexer:
                return own.run(inputs) or {}
            select, compress_index = indexer
            compress_index.run(inputs)
            chosen = select.run(inputs) or {}
            found = own.run(inputs.adding({SELECTION: chosen["indices"]})) or {}
            return found | {name: chosen[name] for name in (*wanted, "nan_counts")}

        job = joined(call, server, [own, compress, *indexer], run)
        return (
            replace(job, results={**own.results, **wanted}, finish=count_nans) if indexer else job
        )

    def _check_fields(self, call: Call) -> None:
        check_int("window", self.window, 1, 2**31 - 1)
        check_float("norm_eps", self.norm_eps)
        given = {*call.tensors, *call.other_caches, *(name for name, x in vars(self).items() if x)}
        for needed, dependants in _DEPENDANTS.items():
            if needed not in given and (stray := given.intersection(dependants)):
                raise InvalidArgument(f"{min(stray)} is set; it needs {needed}, which is missing")
        if {"index", "indices"} <= given:
            raise InvalidArgument("index and indices are set; a call takes only one of them")

    def _plan(self, checked: WindowCall, entries: int, **extra_traits: Any) -> SparsePlan:
        """The window's. Its split is for the entries too, of which a row sees about so many."""
        variant = SparseVariant(**checked.traits, is_listed=False, **extra_traits)
        keys = min(self.window + entries, MAX_CONTEXT)
        return checked.plan(mqa_kernels.plan_sparse, variant, keys, k=keys, window=self.window)

    def _indexer_jobs(
        self, call: Call, server: Resources, checked: WindowCall, entries: Entries
    ) -> list[Job]:
        """That of the selection, and that of the indexer's compressor."""
        cache, _ = other_cache(call, server, "index", IndexSpec, HADAMARD_DIM)
        check_index(call, server, entries.num_rows, entries.block_size)
        q, hadamard = call.meta("index_q"), self.hadamard
        check_choice("the dtype of index_q", q.dtype, FLOAT_DTYPES)
        select = entries.prepare(
            call.step,
            lambda step: part_job(
                replace(call, step=step), server, "index", Select(self.k), INDEX_NAMES
            ),
        )
        server.limits.check_scratch(select.results["indices"].nbytes)
        backend, self_checks = checked.rotating(q.shape[1], q.dtype)

        def run(inputs: Inputs) -> dict[str, torch.Tensor] | None:
            given, rotation = inputs.tensors["index_q"], rotation_of(inputs)
            rotated = mqa_kernels.rotate(given, rotation, hadamard=hadamard, backend=backend)
            return select.run(inputs.adding({"index_q": rotated}))

        read, checks = select.uses["index"], select.self_checks + self_checks
        return [
            replace(
                select, run=run, self_checks=checks, part_backends=frozenset({backend}), uses={}
            ),
            compressor_job(call, server, INDEX, entries, cache, read, self.norm_eps, hadamard),
        ]


def _entry_list(listed: Listed | None, inputs: Inputs) -> KeyList:
    entries = inputs.caches["entries"]
    if SELECTION in inputs.tensors:
        return selected_keys(entries, inputs)
    return listed.keys(entries, inputs) if listed else KeyList(entries.cache, plan=entries.plan)
