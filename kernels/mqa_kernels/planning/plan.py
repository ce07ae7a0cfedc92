"""A plan: one buffer on the device, and a description of it that follows from shapes alone."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch

from mqa_kernels.checks import checks_wait
from mqa_kernels.device import Backend, Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.operators import operator, replayed
from mqa_kernels.planning import host
from mqa_kernels.planning.batch import Batch, bucket
from mqa_kernels.planning.chunks import cut_chunks
from mqa_kernels.planning.columns import Counts, Item, Row
from mqa_kernels.planning.device_rows import TENSOR_FIELDS, DeviceRows, check_rows_on, tensors_of
from mqa_kernels.planning.rows import Rows
from mqa_kernels.planning.schedule import Division, Schedule


@dataclass(frozen=True, kw_only=True)
class Spec:
    """All that decides an operation's launches. Equal specs can share a captured graph."""

    batch: Batch
    layout: Any
    heads: int
    split_kv: int
    """As the plan reports it: 0 for the balanced schedule. Each division has the one that runs."""
    counts: tuple[Counts, ...]
    """For each division, the sizes to launch with: no less than the scheduler's own counts."""

    @property
    def pair_flops(self) -> int:
        """The work of one row on one key."""
        raise NotImplementedError

    @property
    def chunk_flops(self) -> int:
        """The work after which a long call pauses."""
        raise NotImplementedError

    @property
    def scratch_bytes(self) -> int:
        """Device memory that a call takes besides its results."""
        return 0

    def may_be_long(self, division: Division) -> bool:
        most_pairs = len(division.rows) * division.max_tiles * division.tile
        return most_pairs * self.pair_flops > self.chunk_flops

    def holds(self, rows: Rows) -> bool:
        """For rows of the batch's shape."""
        return True

    def padded(self) -> Self:
        """With sizes rounded up, so that many steps share it. Logits may gain columns."""
        counts = (
            Counts(*map(min, map(bucket, own), division.capacity))
            for own, division in zip(self.counts, self.batch.divisions, strict=True)
        )
        return replace(self, counts=tuple(counts))


S = TypeVar("S", bound=Spec)


@dataclass(frozen=True)
class Named:
    """PyTorch's operators take no objects, so a spec or a batch goes by a name."""

    name: str
    value: Any


_by_name = WeakValueDictionary[str, Named]()
_numbers = itertools.count()


@functools.lru_cache(1024)
def _named(value: Spec | Batch) -> Named:
    named = Named(f"{type(value).__name__} {next(_numbers)}", value)
    _by_name[named.name] = named
    return named


class Work(NamedTuple):
    """One division of a plan, as a back end takes it."""

    spec: Any
    division: Division
    counts: Counts
    device_counts: torch.Tensor
    rows: torch.Tensor
    tables: torch.Tensor
    items: torch.Tensor
    merges: torch.Tensor
    unplanned: DeviceRows | None = None
    """If set, the tables above are undefined, and the kernel plans these rows itself."""

    @property
    def backend(self) -> Backend:
        backend: Backend = self.spec.batch.backend
        return backend

    def host_rows(self) -> Row:
        return Row(*self.rows.cpu().numpy().astype(np.int64).T)

    def cuts(self) -> tuple[int, ...]:
        """The items at which a call that pauses starts a new chunk. Waits if it may be long."""
        division, spec = self.division, self.spec
        if not spec.may_be_long(division) or not len(self.items):
            return ()
        item = Item(*self.items.cpu().numpy().astype(np.int64).T)
        pairs = item.row_count * (item.stop_tile - item.first_tile) * division.tile
        return cut_chunks(pairs * spec.pair_flops, division.wave, spec.chunk_flops)


class Plan(Generic[S]):
    """Made once for a step, and run for each layer."""

    def __init__(self, spec: S, buffer: torch.Tensor, rows: DeviceRows | None = None) -> None:
        self.spec = spec
        self.buffer = buffer
        self.layer_tables: torch.Tensor | None = None
        """If set, the cache is read through these, which point to one layer of a larger pool."""
        self._rows = rows
        self._names = _named(spec), _named(spec.batch)

    @classmethod
    def of(cls, spec: S, rows: Rows | DeviceRows) -> Self:
        """Host rows are refused if they are bad, and get launches of their exact size."""
        batch = spec.batch
        if isinstance(rows, DeviceRows):
            check_rows_on(batch.device.torch_device, rows)
            plan = cls(spec, batch.new_buffer(), rows)
            plan.update()
            return plan
        buffer, counts = _fill(_named(batch), rows)
        if counts is None:
            # The host names the bad value. It passes one that lies between two rows' ranges.
            rows = host.checked(rows, batch)
            batch = batch.with_sequences(len(rows.block_tables))
            buffer, counts = _fill(_named(batch), rows)
        return cls(replace(spec, batch=batch, counts=counts or spec.counts), buffer)

    def following(self, rows: Rows) -> tuple[Self, int] | None:
        """A plan of other rows with this one's padded launches, and its `split_kv`.

        It takes a fraction of a new plan's time. None if the rows do not fit, or are bad.
        """
        spec, batch = self._padded, self.spec.batch
        if not batch.shape.holds(rows, batch.block_size) or not spec.holds(rows):
            return None
        buffer, counts = _fill(self._names[1], rows)
        if counts is None or any(
            needed > room
            for own, launched in zip(counts, spec.counts, strict=True)
            for needed, room in zip(own[:3], launched[:3], strict=True)
        ):
            return None
        plan, names = object.__new__(type(self)), (self._padded_name, self._names[1])
        vars(plan).update(vars(self), spec=spec, buffer=buffer, _names=names)
        return plan, spec.split_kv or max(1, *(own.splits for own in counts))

    @functools.cached_property
    def _padded(self) -> S:
        return self.spec.padded()

    @functools.cached_property
    def _padded_name(self) -> Named:
        return _named(self._padded)

    @classmethod
    def named(cls, name: str, buffer: torch.Tensor, layer_tables: torch.Tensor | None) -> Self:
        """The plan whose `operands` these are."""
        plan = cls(_by_name[name].value, buffer)
        plan.layer_tables = layer_tables
        return plan

    @property
    def operands(self) -> tuple[str, torch.Tensor, torch.Tensor | None]:
        return self._names[0].name, self.buffer, self.layer_tables

    @property
    def device(self) -> Device:
        return self.spec.batch.device

    @property
    def backend(self) -> Backend:
        return self.spec.batch.backend

    @property
    def layout(self) -> Any:
        return self.spec.layout

    @property
    def num_blocks(self) -> int:
        return self.spec.batch.num_blocks

    @property
    def num_rows(self) -> int:
        return self.spec.batch.shape.rows

    @property
    def heads(self) -> int:
        return self.spec.heads

    @property
    def scratch_bytes(self) -> int:
        return self.spec.scratch_bytes

    @property
    def schedule(self) -> Schedule:
        return "legacy" if self.spec.split_kv else "balanced"

    @property
    def split_kv(self) -> int:
        """The fixed split, or the most that balancing gave a row. `DeviceRows` wait for that."""
        if self.spec.split_kv:
            return self.spec.split_kv
        counts = self.spec.counts if self._rows is None else self._summary()[0]
        return int(max(1, *(own.splits for own in counts)))

    @property
    def is_chunked(self) -> bool:
        """Whether a call is long enough to pause for other work."""
        spec = self.spec
        may_be = any(map(spec.may_be_long, spec.batch.divisions))
        return may_be and any(work.cuts() for work in self.work())

    def update(self) -> None:
        """Plans again from what the tensors of its `DeviceRows` hold by then. It never waits."""
        if self._rows is None:
            raise InvalidArgument("the plan is of Rows; only a plan of DeviceRows can be updated")
        rows = self._rows
        _plan(self._names[1].name, self.buffer, rows.num_keys, *tensors_of(rows))

    def check(self) -> None:
        """Waits for the last update, and raises if that met a value out of range."""
        if self._rows is not None and any(errors := self._summary()[1]):
            host.download(self._rows, self.spec.batch)
            raise InvalidArgument(
                f"sequence {errors.index(1)} had a length, an offset or a block id out of range "
                "when the plan was last updated"
            )

    def work(self) -> Iterator[Work]:
        arrays, spec = self.spec.batch.arrays(self.buffer), self.spec
        tables = arrays.tables if self.layer_tables is None else self.layer_tables
        for number, (division, counts) in enumerate(
            zip(spec.batch.divisions, spec.counts, strict=True)
        ):
            rows, own = (
                arrays.rows[division.rows.start : division.rows.stop],
                arrays.scheduled[number],
            )
            items = own.items[: counts.items]
            yield Work(
                spec, division, counts, arrays.counts[number], rows, tables, items, own.merges
            )

    def _summary(self) -> tuple[tuple[Counts, ...], list[int]]:
        return _summary(self.spec.batch, self.buffer)


def _fill(named: Named, rows: Rows) -> tuple[torch.Tensor, tuple[Counts, ...] | None]:
    """A new buffer, and its counts unless the device found a bad value. The host would raise."""
    batch: Batch = named.value
    buffer = batch.new_buffer()
    if not batch.runs_kernels:
        rows = host.checked(rows, batch)
        host.fill_on_host(batch.arrays(buffer), rows, batch)
        return buffer, host.counts_on_host(rows, batch)
    _plan_uploaded(named.name, buffer, *host.upload(rows, batch))
    counts, errors = _summary(batch, buffer)
    return buffer, None if any(errors) else counts


def _summary(batch: Batch, buffer: torch.Tensor) -> tuple[tuple[Counts, ...], list[int]]:
    """Waits for the counts and the errors."""
    summary, size = buffer[: batch.summary_size].tolist(), len(Counts._fields)
    counts = tuple(
        # The scheduler is not launched for a division that can have no items.
        Counts(*summary[number * size :][:size])
        if batch.has_items and own.max_groups
        else own.capacity._replace(splits=own.max_groups and own.split_kv)
        for number, own in enumerate(batch.divisions)
    )
    return counts, summary[len(counts) * size :]


@replayed
def _plan_uploaded(batch_name: str, buffer: torch.Tensor, sent: torch.Tensor, width: int) -> None:
    rows = host.uploaded_rows(sent, width, _by_name[batch_name].value)
    _plan(batch_name, buffer, None, *tensors_of(rows))


@operator("buffer")
def _plan(
    batch_name: str,
    buffer: torch.Tensor,
    num_keys: int | None,
    block_tables: torch.Tensor | None,
    context_lens: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor | None,
    row_sequences: torch.Tensor | None,
    row_starts: torch.Tensor | None,
    row_ends: torch.Tensor | None,
    first_new: torch.Tensor | None,
) -> None:
    batch: Batch = _by_name[batch_name].value
    tensors = (
        block_tables,
        context_lens,
        cu_seqlens_q,
        row_sequences,
        row_starts,
        row_ends,
        first_new,
    )
    rows = DeviceRows(
        num_rows=batch.shape.rows,
        max_query_len=batch.shape.max_query_len,
        num_keys=num_keys,
        **dict(zip(TENSOR_FIELDS, tensors, strict=True)),
    )
    if not batch.runs_kernels:
        return host.fill_on_host(batch.arrays(buffer), host.download(rows, batch), batch)
    if checks_wait() and first_new is None:
        host.download(rows, batch)
    # Imported late: Triton exists only on Linux, and a CPU needs none.
    from mqa_kernels.planning import triton_backend

    return triton_backend.fill(batch.arrays(buffer), rows, batch)
