"""The host's share of planning: rows, slots, options and devices. No kernel runs here."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mqa_kernels import (
    MAX_CONTEXT,
    MAX_K,
    MAX_SPLIT_KV,
    Device,
    IndexCache,
    IndexLayout,
    InvalidArgument,
    Rows,
    Slots,
    legacy_split_kv,
    plan_attention,
    plan_logits,
    plan_select,
)
from mqa_kernels.device import _describe
from mqa_kernels.formats.floats import E4M3FN, E4M3FNUZ
from mqa_kernels.indexer.segments import Segments
from mqa_kernels.indexer.top_k_settings import TopKSettings
from mqa_kernels.planning.rows import TABLE_PADDING

BLOCKS = 8
CACHE = IndexCache.zeros(IndexLayout(), BLOCKS)
CPU = Device.of("cpu")


def gpu(arch="gfx950", compute_units=256):
    return Device(torch.device("cpu"), arch, arch, compute_units)


def decode(lens):
    """Unrelated rows: neighbours have different tables."""
    blocks = np.arange(len(lens)) % BLOCKS
    return Rows.decode(blocks[:, None].repeat(-(-max(lens) // 64), axis=1), lens)


def plan(rows, device=None, cache=CACHE, heads=64, **options):
    return plan_logits(cache, rows, heads=heads, device=device or gpu(), backend="torch", **options)


def refused(message):
    return pytest.raises(InvalidArgument, match=re.escape(message))


@st.composite
def batches(draw, block_size=64, entries=40):
    """Any ranges, empty ones too, over a few sequences of which some have equal tables."""
    seeds = draw(st.lists(st.integers(0, 2), min_size=1, max_size=4))
    tables = [np.random.default_rng(seed).integers(BLOCKS, size=entries) for seed in seeds]
    key = st.integers(0, block_size * entries)
    row = st.tuples(st.integers(0, len(tables) - 1), st.just(0) | key, key)
    rows = np.array(draw(st.lists(row, max_size=12)), int).reshape(-1, 3)
    return Rows.ranges(tables, *rows.T)


class TestSplitKV:
    @pytest.mark.parametrize(
        ("arch", "units", "rows", "shuffled", "expected"),
        [
            ("gfx950", 256, 6144, False, 10),
            ("gfx950", 256, 8192, True, 10),
            ("gfx950", 256, 64, False, 10),
            ("gfx950", 256, 1, False, 520),
            ("gfx942", 304, 1, False, 610),
            ("gfx1250", 256, 8192, True, 40),
            ("gfx1250", 256, 8192, False, 10),
        ],
    )
    def test_the_default_is_aiters(self, arch, units, rows, shuffled, expected):
        device, cache = gpu(arch, units), IndexCache.zeros(IndexLayout(shuffled=shuffled), BLOCKS)
        assert legacy_split_kv(device, rows, shuffled=shuffled) == expected
        default = plan(decode([1] * rows), device, cache)
        assert (default.schedule, default.split_kv) == ("legacy", expected)

    def test_waves_per_eu_counts_except_on_gfx1250(self):
        assert legacy_split_kv(gpu("gfx950"), 64, waves_per_eu=3) == 15
        assert legacy_split_kv(gpu("gfx1250"), 64, waves_per_eu=3) == 10

    @pytest.mark.parametrize("split_kv", [0, -1, True, False, 2.0, "2", MAX_SPLIT_KV + 1])
    def test_a_bad_override_is_refused(self, split_kv):
        with refused(f"split_kv is {split_kv!r}; it must be an integer from 1 to {MAX_SPLIT_KV}"):
            plan(decode([1]), split_kv=split_kv)

    @pytest.mark.parametrize("split_kv", [2, 0, 2.0])
    @pytest.mark.parametrize(
        ("planner", "options"), [(plan_logits, {}), (plan_select, {"k": 0}), (plan_attention, {})]
    )
    def test_with_the_balanced_schedule_it_is_refused_first(self, planner, options, split_kv):
        with refused(f"split_kv is {split_kv}; it cannot be set with the balanced"):
            planner(None, None, heads=0, split_kv=split_kv, schedule="balanced", **options)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"schedule": "even"}, "schedule is 'even'; it must be one of None, 'legacy'"),
            ({"width": 99}, f"width is 99; it must be an integer from 100 to {MAX_CONTEXT}"),
            ({"heads": 129}, "query heads is 129; it must be an integer from 1 to 128"),
        ],
    )
    def test_refusals(self, options, message):
        with refused(message):
            plan(decode([100]), **options)


class TestSegments:
    @pytest.mark.parametrize(("rows", "width"), [(0, 0), (1, 0), (1, 8192), (513, 128 * 1024)])
    def test_rows_that_are_short_or_many_take_one_round(self, rows, width):
        segments = Segments.of(rows, width, 2048, gpu(), TopKSettings())
        assert (segments.rounds, segments.programs) == (1, rows)

    @pytest.mark.parametrize("k", [0, True, MAX_K + 1])
    def test_a_bad_k_is_refused(self, k):
        with refused(f"k is {k}; it must be an integer from 1 to {MAX_K}"):
            Segments.of(1, 1, k, gpu(), TopKSettings())


def needed_entries(rows, block_size):
    needed = np.zeros(rows.block_tables.shape, bool)
    for sequence, start, end in zip(rows.sequences, rows.starts, rows.ends, strict=True):
        for key in range(start, end):
            needed[sequence, key // block_size] = True
    return needed


class TestTables:
    @given(rows=batches(block_size=3, entries=6))
    def test_an_entry_is_checked_if_and_only_if_a_row_needs_it(self, rows):
        for (sequence, entry), needed in np.ndenumerate(needed_entries(rows, 3)):
            tables = rows.block_tables.copy()
            tables[sequence, entry] = BLOCKS
            spoilt = Rows.ranges(tables, rows.sequences, rows.starts, rows.ends)
            if needed:
                with refused(f"block_tables[{sequence}, {entry}] is {BLOCKS}"):
                    spoilt.checked(3, BLOCKS)
            else:
                spoilt.checked(3, BLOCKS)

    @given(rows=batches(block_size=16), junk=st.sampled_from([-(2**63), -1, BLOCKS, 2**63 - 1]))
    def test_unneeded_entries_may_hold_anything_and_never_reach_a_kernel(self, rows, junk):
        tables = np.where(needed_entries(rows, 16), rows.block_tables, junk)
        checked = Rows.ranges(tables, rows.sequences, rows.starts, rows.ends).checked(16, BLOCKS)
        assert not checked.block_tables[~needed_entries(checked, 16)].any()
        assert checked.block_tables.shape[1] * 16 % TABLE_PADDING == 0
        for row in range(len(rows)):
            np.testing.assert_array_equal(checked.slots(row, 16), rows.slots(row, 16))

    @given(blocks=st.lists(st.integers(0, 2), min_size=1, max_size=9))
    def test_only_neighbouring_equal_tables_merge(self, blocks):
        checked = Rows.decode([[7, block] for block in blocks], [65] * len(blocks)).checked(64, 8)
        assert checked.block_tables[checked.sequences, 1].tolist() == blocks
        assert len(checked.block_tables) == 1 + np.count_nonzero(np.diff(blocks))


TABLE = [[0, 1]]
TO_MAX = f"to {MAX_CONTEXT}"
ROW_REFUSALS = {
    "context_lens or row_ends: row 0 ends at key 129, but block_tables covers 128 (2 blocks of 64)":
        lambda: Rows.decode(TABLE, [129]),
    "block_tables[0, 1] is 8; it must be from 0 to 7":
        lambda: Rows.decode([[0, 8]], [65]),
    "block_tables[0, 0] is -1; it must be from 0 to 7":
        lambda: Rows.decode([[-1]], [1]),
    f"block_tables[0, 0] is {2**32}; it must be from 0 to 7":
        lambda: Rows.decode([[2**32]], [1]),
    f"block_tables[0, 0] is {2**62}; it must be from 0 to 7":
        lambda: Rows.decode(np.array([[2**62]], np.uint64), [1]),
    "block_tables has shape [2]; it must be [batch, max_blocks]":
        lambda: Rows.decode([0, 1], [1]),
    "the dtype of block_tables is float64; it must be an integer":
        lambda: Rows.decode([[0.0]], [1]),
    "the dtype of context_lens is torch.bfloat16; it must be an integer":
        lambda: Rows.decode(TABLE, torch.ones(1, dtype=torch.bfloat16)),
    f"context_lens[0] is -1; it must be from 0 {TO_MAX}":
        lambda: Rows.decode(TABLE, [-1]),
    f"context_lens[0, 1] is {2**40}; it must be from -{MAX_CONTEXT} {TO_MAX}":
        lambda: Rows.decode(TABLE, [[1, 2**40]]),
    "context_lens has shape [2]; it must be [1]":
        lambda: Rows.decode(TABLE, [1, 1]),
    "context_lens has shape [1, 2]; it must be [1, 3]":
        lambda: Rows.decode(TABLE, [[1, 2]], 3),
    f"num_rows is -1; it must be an integer from 0 to {2**31}":
        lambda: Rows.decode(TABLE, [1], -1),
    "q has 3 rows; it must have the same number, 1 or more, for each of the 2 sequences":
        lambda: Rows.decode(TABLE * 2, [1, 1], 3),
    "q has 2 rows; block_tables has no sequence for them":
        lambda: Rows.prefill(np.zeros((0, 1), int), [], [0], 2),
    "cu_seqlens_q has shape [1]; it must be [2]":
        lambda: Rows.prefill(TABLE, [9], [0]),
    "cu_seqlens_q[0] is 1; it must be from 0 to 0":
        lambda: Rows.prefill(TABLE, [9], [1, 2]),
    "cu_seqlens_q[1] is 5; it must be from 0 to 4":
        lambda: Rows.prefill(TABLE, [9], [0, 5], 4),
    "cu_seqlens_q[2] is 2; it must not be below the 3 before it":
        lambda: Rows.prefill(TABLE * 2, [9, 9], [0, 3, 2]),
    "row_sequences[0] is 1; it must be from 0 to 0":
        lambda: Rows.ranges(TABLE, [1], [0], [1]),
    f"row_starts[0] is -1; it must be from 0 {TO_MAX}":
        lambda: Rows.ranges(TABLE, [0], [-1], [1]),
    "row_ends has shape [2]; it must be [1]":
        lambda: Rows.ranges(TABLE, [0], [0], [1, 1]),
    "row_ends[0] is 11; it must be from 0 to 10":
        lambda: Rows.contiguous([0], [11], 10),
    f"the number of keys is {2**31}; it must be an integer from 0 {TO_MAX}":
        lambda: Rows.contiguous([0], [1], 2**31),
}  # fmt: skip


class TestRows:
    @pytest.mark.parametrize(
        ("rows", "ends"),
        [
            (Rows.decode(TABLE * 2, [128, 1], 4), [127, 128, 0, 1]),
            (Rows.decode(TABLE, [[7, -1, 3]]), [7, 0, 3]),
            (Rows.prefill(TABLE * 3, [9, 5, 2], [0, 2, 2, 3], 4), [8, 9, 2, 0]),
            (Rows.ranges(TABLE, [0, 0], [0, 9], [4, 3]), [4, 0]),
        ],
    )
    def test_each_form_of_batch_reduces_to_ranges(self, rows, ends):
        checked = rows.checked(64, BLOCKS)
        assert (checked.starts.tolist(), checked.ends.tolist()) == ([0] * len(ends), ends)

    @pytest.mark.parametrize("message", ROW_REFUSALS)
    def test_a_refusal_names_the_field_the_value_and_the_limit(self, message):
        with refused(message):
            ROW_REFUSALS[message]().checked(64, BLOCKS)

    def test_the_largest_uint64_does_not_wrap_to_padding(self):
        largest = np.array([[2**64 - 1]], np.uint64)
        with pytest.raises(InvalidArgument, match=r"context_lens\[0, 0\] is \d{19,}; it must be"):
            Rows.decode(TABLE, largest)
        with pytest.raises(InvalidArgument, match=r"slots\[0\] is \d{19,}; it must be"):
            Slots(largest[0], 64, CPU)


class TestSlots:
    def test_only_padding_may_repeat(self):
        assert Slots([-1, 63, -1, 0], 64, CPU).uploaded[0].tolist() == [-1, 63, -1, 0]
        with refused("slots holds 5 more than once"):
            Slots([5, -1, 5], 64, CPU)

    @pytest.mark.parametrize(
        ("slot", "capacity", "last"), [(-2, 64, 63), (64, 64, 63), (2**31, 2**33, 2**31 - 1)]
    )
    def test_a_slot_must_fit_the_cache_and_int32(self, slot, capacity, last):
        with refused(f"slots[1] is {slot}; it must be from -1 to {last}"):
            Slots([0, slot], capacity, CPU)

    def test_checked_slots_serve_any_cache_as_large_on_their_device(self):
        slots = Slots([0], 64, CPU)
        assert Slots.for_cache(slots, 128, CPU) is slots
        for capacity, device in ((63, CPU), (64, gpu())):
            with refused(f"checked for 64 slots on cpu; the cache has {capacity}"):
                Slots.for_cache(slots, capacity, device)

    def test_the_callers_array_can_change_after_the_check(self):
        array = np.array([3])
        slots = Slots(array, 64, CPU)
        array[0] = 999
        assert slots.uploaded[0].tolist() == [3]


class TestDevice:
    @pytest.fixture
    def describe(self, monkeypatch):
        """Describes a card from the properties that PyTorch would report for it."""
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
        # Descriptions are cached, and these must not outlive the test.
        monkeypatch.setattr("mqa_kernels.device._describe", _describe.__wrapped__)

        def describe(units=304, triton=(3, 9), **properties):
            card = SimpleNamespace(name="A GPU", multi_processor_count=units, **properties)
            monkeypatch.setattr(
                torch.version, "hip", "7.2" if "gcnArchName" in properties else None
            )
            monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
            monkeypatch.setattr("mqa_kernels.device.triton_version", lambda: triton)
            return Device.of("cuda")

        return describe

    @pytest.mark.parametrize(
        ("properties", "arch", "fp8", "scaled_dot", "lanes"),
        [
            # ROCm reports a major and a minor too, and the MI300X's look like an NVIDIA card's.
            (
                {"gcnArchName": "gfx942:sramecc+:xnack-", "major": 9, "minor": 4},
                *("gfx942", E4M3FNUZ, False, 64),
            ),
            ({"gcnArchName": "gfx950:sramecc+:xnack-"}, "gfx950", E4M3FN, True, 64),
            ({"gcnArchName": "gfx1250"}, "gfx1250", E4M3FN, True, 32),
            ({"gcnArchName": "gfx90a:xnack-", "major": 9, "minor": 0}, "gfx90a", None, False, 64),
            ({"major": 8, "minor": 0}, "sm_80", None, False, 32),
            ({"major": 9, "minor": 0}, "sm_90", E4M3FN, False, 32),
            ({"major": 12, "minor": 0}, "sm_120", E4M3FN, False, 32),
        ],
    )
    def test_a_gpu_is_described(self, describe, properties, arch, fp8, scaled_dot, lanes):
        device = describe(**properties)
        assert device == Device(torch.device("cuda:3"), "A GPU", arch, 304)
        assert (device.native_fp8, device.has_scaled_dot, device.lanes) == (fp8, scaled_dot, lanes)
        assert device.is_amd == ("gcnArchName" in properties)

    @pytest.mark.parametrize(
        ("properties", "backends"),
        [
            ({"gcnArchName": "gfx942:sramecc+:xnack-", "triton": (3, 6)}, "triton gluon torch"),
            ({"gcnArchName": "gfx950:sramecc+:xnack-"}, "triton gluon torch"),
            ({"gcnArchName": "gfx1250"}, "triton gluon torch"),
            ({"gcnArchName": "gfx1250", "triton": (3, 6)}, "torch"),
            ({"gcnArchName": "gfx90a:xnack-"}, "triton torch"),
            ({"major": 9, "minor": 0}, "gluon_hopper triton gluon torch"),
            ({"major": 12, "minor": 0}, "triton torch"),
        ],
    )
    def test_a_gpu_is_offered_what_builds_for_it(self, describe, properties, backends):
        assert describe(**properties).backends == tuple(backends.split())

    @pytest.mark.parametrize(
        ("arch", "units", "split_kv"),
        [("gfx942", 304, 40), ("gfx942", 38, 10), ("gfx950", 256, 40), ("gfx950", 32, 10)],
    )
    def test_a_partition_is_planned_for_as_a_small_gpu(self, describe, arch, units, split_kv):
        assert legacy_split_kv(describe(units, gcnArchName=arch), 16) == split_kv

    def test_other_kinds_of_device_are_refused(self):
        with refused("device is meta; it must be cpu or cuda:N"):
            Device.of("meta")

    def test_a_cpu_offers_triton_only_in_the_interpreter(self, monkeypatch):
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        assert (CPU.backend(), CPU.backend("triton")) == ("torch", "triton")
        monkeypatch.delenv("TRITON_INTERPRET")
        with refused("backend on cpu is 'triton'; it must be one of 'torch'"):
            CPU.backend("triton")

    def test_uploads_are_aligned_int32(self):
        arrays = [np.arange(3), np.zeros((0, 5), int), np.arange(10).reshape(2, 5), np.arange(1)]
        for array, sent in zip(arrays, CPU.upload(*arrays), strict=True):
            assert (sent.dtype, sent.data_ptr() % 16) == (torch.int32, 0)
            np.testing.assert_array_equal(sent, array)
