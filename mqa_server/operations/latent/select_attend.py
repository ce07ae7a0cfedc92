"""SelectAttend: a whole sparse layer, whose indices need not leave the device."""

from dataclasses import dataclass, replace

import torch

from mqa_kernels import InvalidArgument
from mqa_server.caches.registry import Handle
from mqa_server.engine.job import SELECTION, Inputs, Job
from mqa_server.engine.selections import SelectionUse
from mqa_server.operations.call import Call, Resources
from mqa_server.operations.family import KernelOperation
from mqa_server.operations.indexer import Select, count_nans
from mqa_server.operations.latent.call import SPARSE, LatentCall, attend_to_selection
from mqa_server.operations.parts import joined, part_job

INDEX_NAMES = {
    "q": "index_q",
    "weights": "weights",
    "q_scales": "index_q_scales",
    "keys": "index_keys",
    "key_scales": "index_key_scales",
}


@dataclass(frozen=True)
class SelectAttend(KernelOperation):
    answer = "output"
    tolerance = 1e-2
    schedules = ("balanced",)

    k: int = 0
    return_lse: bool = False
    return_indices: bool = False

    @classmethod
    def tuned_as(cls) -> tuple[str, ...]:
        return (SPARSE,)

    @classmethod
    def to_warm(cls, call: Call) -> list[Call]:
        """Its kernels are those of `Select` and `LatentAttend`."""
        return []

    def prepare(self, call: Call, server: Resources) -> Job:
        has_own = call.tensors.keys() & {"keys", "key_scales"}
        appends = bool(has_own) or (call.appends and "index_keys" not in call.tensors)
        checked = LatentCall(replace(call, appends=appends), server, self.return_lse)
        check_index(call, server, len(checked.rows), checked.layout.block_size)
        select = part_job(call, server, "index", Select(self.k), INDEX_NAMES)
        indices = select.results["indices"]
        server.limits.check_scratch(indices.nbytes)
        wanted = {"indices": indices} if self.return_indices else {}
        checked.check_reply(indices.nbytes * self.return_indices)
        attend = checked.attention_job(checked.sparse_plan(self.k), attend_to_selection)

        def run(inputs: Inputs) -> dict[str, torch.Tensor]:
            chosen = select.run(inputs) or {}
            selection = {SELECTION: chosen["indices"]}
            found = attend.run(inputs.adding(selection)) or {}
            return found | selection | {name: chosen[name] for name in (*wanted, "nan_counts")}

        job = joined(call, server, [attend, select], run)
        assert isinstance(call.cache, Handle)
        shape = len(checked.rows), self.k
        return replace(
            job,
            results={**attend.results, **wanted},
            finish=count_nans,
            selection=SelectionUse(server.selections, call.step.id, call.cache.name, shape, False),
        )


def check_index(call: Call, server: Resources, rows: int, block_size: int) -> None:
    """What `Select` alone would not refuse: an index that does not match the cache beside it."""
    if (handle := call.other_caches.get("index")) is not None:
        theirs = server.registry.find(handle).spec.block_layout.block_size
        if theirs != block_size:
            raise InvalidArgument(
                f"the block size of index is {theirs}; it must be {block_size}, "
                "because the two caches share their block tables"
            )
    if (shape := call.meta("index_q").shape)[:1] != (rows,):
        raise InvalidArgument(f"index_q has shape {list(shape)}; it must have the {rows} rows of q")
