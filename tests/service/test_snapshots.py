"""`save`, `load` and `copy_to`."""

import asyncio
import errno
import json
import os
import re
import tracemalloc
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from mqa_client import AsyncClient, Client, InvalidArgument, StaleHandle
from mqa_client.snapshots import snapshot_info, transfers
from tests.service.families import SPECS, contents, create, filled
from tests.service.v4 import Model, batch_of, spans
from tests.support import ROOT

FP8 = {"dtype": "fp8_e4m3fn"}
with_fixtures = settings(suppress_health_check=list(HealthCheck), max_examples=12)


@pytest.fixture(scope="module")
def server(lane_server):
    return lane_server


@pytest.fixture(scope="module")
def second_server(serve):
    return serve()


@pytest.fixture
def other(second_server):
    with Client(second_server.address) as other:
        yield other
        for cache in other.list_caches():
            other.delete_cache(cache.name)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


@pytest.fixture
def saved(client, path):
    """The cache whose blocks 4 and 1 are at `path`."""
    cache = filled(create(client, "kv", "saved", **FP8, k_descale=[1, 2, 3]))
    cache.save(path, block_ids=[4, 1])
    return cache


def parts_of(path):
    with safe_open(path, "numpy") as file:
        return load_file(path), file.metadata()


def rewrite(path, change):
    """`change` edits the header, and returns the new data."""
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    data = change(header := json.loads(whole[8:end]), whole[end:])
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_refused(cache, path, message, **options):
    with pytest.raises(InvalidArgument, match=message):
        cache.load(path, **options)
    assert not contents(cache).any()


@pytest.mark.parametrize("kind", SPECS)
def test_a_cache_outlives_its_server_in_a_file(linked, other, path, kind):
    cache = filled(create(linked, kind))
    cache.save(str(path))
    restored = other.create_cache_like(snapshot_info(path))
    info = restored.load(path)
    assert type(restored) is type(cache)
    assert (info.name, info.spec, info.block_ids) == ("cache", cache.info.spec, (0, 1, 2, 3, 4, 5))
    np.testing.assert_array_equal(contents(restored), contents(cache))


@pytest.mark.parametrize("kind", SPECS)
@with_fixtures
@given(random=st.randoms(use_true_random=True))
def test_chosen_blocks_go_to_their_targets_and_no_others_change(
    client, other, path, monkeypatch, kind, random
):
    source = filled(create(client, kind, layers=2, exist_ok=True))
    target = filled(create(other, kind, layers=2, num_blocks=7, exist_ok=True), seed=1)
    monkeypatch.setattr(transfers, "CHUNK_BYTES", random.randint(1, 4 * source.info.block_bytes))
    count, expected, reports = random.randint(0, 6), contents(target), []
    ids, targets = (
        random.sample(range(6), count),
        random.choice([random.sample(range(7), count), None]),
    )
    expected[:, targets or ids] = contents(source)[:, ids]
    progress, passes = lambda *report: reports.append(report), random.choice([0, 1, 2])
    if passes:
        source.save(path, block_ids=ids)
        target.load(path, block_ids=targets, verify=passes == 2, progress=progress)
    else:
        source.copy_to(target, block_ids=ids, target_ids=targets, progress=progress)
    np.testing.assert_array_equal(contents(target), expected)
    total = (passes or 1) * 2 * count * source.info.block_bytes
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, total), (total, total))


@pytest.mark.parametrize("through_file", [False, True])
def test_a_v4_sequence_goes_on_in_another_server_only_where_it_ended(
    client, other, path, through_file
):
    def moved(cache):
        copy = other.create_cache_like(cache.info)
        if through_file:
            cache.save(path)
            copy.load(path)
        else:
            cache.copy_to(copy)
        return copy

    layer, given = (model := Model(client)).layers[1], spans(6, 6, 3)
    model.window.v4_attend(**layer.call(spans(0, 0, 6)), **batch_of(spans(0, 0, 6)))
    layer.compressor, layer.indexer = (
        replace(x, cache=moved(x.cache), state=moved(x.state))
        for x in (layer.compressor, layer.indexer)
    )
    window, late = moved(model.window), spans(7, 7)
    with pytest.raises(InvalidArgument, match="that block holds positions 0 to 5"):
        window.v4_attend(**layer.call(late), **batch_of(late))
    layer.assert_right(window.v4_attend(**layer.call(given), **batch_of(given)), given)


def test_a_compressors_positions_stay_with_their_blocks(linked, path, monkeypatch):
    source, target = (create(linked, "compressor", name) for name in ("source", "target"))
    for cache in (source, target):
        monkeypatch.setattr(cache, "info", replace(cache.info, blocks_per_transfer=2))
    held, every = np.arange(36, dtype=np.int32).reshape(3, 6, 2), {"block_ids": range(6)}
    for layer, blocks in enumerate(contents(source)):
        source.import_blocks(layer=layer, **every, blocks=blocks, positions=held[layer])
    source.save(path, block_ids=[5, 0, 3])
    target.load(path, block_ids=[1, 2, 4])
    found, expected = np.empty_like(held), np.zeros_like(held)
    for layer in range(3):
        target.export_blocks(layer=layer, **every, out_positions=found[layer])
    expected[:, [1, 2, 4]] = held[:, [5, 0, 3]]
    np.testing.assert_array_equal(found, expected)

    tensors, header = parts_of(path)
    parts = [tensors[name] for name in ("block_ids", "blocks", "positions")]
    assert tensors["checksum"] == zlib.crc32(b"".join([header["description"].encode(), *parts]))
    save_file(tensors | {"positions": tensors["positions"] + 1}, path, header)
    assert_refused(target, path, "is damaged")


def test_bad_positions_are_refused(client):
    state, kv = (create(client, kind, kind) for kind in ("compressor", "kv"))
    one = {"layer": 0, "block_ids": [0]}
    for cache, positions, message in [
        (state, [[0, 1], [0, 1]], r"positions is int64 \[2, 2\]; .* \[1, 2\]"),
        (state, [[0, 2**31]], "it must be integers of 32 bits"),
        (kv, [[0, 1]], "positions is set; it is for compressor caches"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            cache.import_blocks(**one, blocks=cache.export_blocks(**one), positions=positions)
    with pytest.raises(InvalidArgument, match="out_positions is set; it is for compressor"):
        kv.export_blocks(**one, out_positions=np.empty((1, 2), np.int32))


def test_the_file_is_as_the_manual_describes_it(saved, path):
    notes = {"tokens": "[1, 2]", 'a "key"\n': "é\ud800"}
    saved.save(path, block_ids=[4, 1], metadata=notes)
    tensors, header = parts_of(path)
    np.testing.assert_array_equal(tensors["blocks"], contents(saved)[:, [4, 1]], strict=True)
    assert (tensors["block_ids"].tolist(), header["mqa_snapshot_version"]) == ([4, 1], "1")
    parts = header["description"].encode(), tensors["block_ids"], tensors["blocks"]
    assert tensors["checksum"].tolist() == [zlib.crc32(b"".join(parts))]
    assert json.loads(header["description"])["descales"]["k_descale"] == [1, 2, 3]
    save_file(tensors, path, header)  # Another program may write one too.
    assert saved.load(path).metadata == notes


def test_the_python_in_the_manual_runs(server, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/snapshots.md").read_text(), re.DOTALL
    )
    exec(code.replace("localhost:50051", server.address), names := {})
    names["client"].close()
    written, copied = (contents(client.kv_cache(name)) for name in ("model", "copy"))
    assert written.any()
    np.testing.assert_array_equal(copied[:, 5:7], written[:, :2])


def test_an_index_snapshot_loads_into_the_other_layout(client, path):
    cache = filled(create(client, "index"))
    cache.save(path)
    (shuffled := create(client, "index", "shuffled", layout="shuffled")).load(path)
    np.testing.assert_array_equal(contents(shuffled, layout="plain"), contents(cache))
    assert (contents(shuffled) != contents(cache)).any()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("latent", {}, "holds blocks of KVCacheSpec.* cannot be read as LatentCacheSpec"),
        ("kv", {"dtype": "fp8_e4m3fnuz"}, "dtype='fp8_e4m3fn'.* cannot be read as .*fnuz"),
        ("kv", FP8 | {"layout": "shuffled"}, "layout='plain'.* cannot be read as .*'shuffled'"),
        ("kv", FP8 | {"layers": 4}, "has layers=3; 'cache' has 4"),
        ("kv", FP8 | {"k_descale": [1, 2, 4]}, "k_descale of 3.0; layer 2 .* created with 4.0"),
        ("kv", FP8, "k_descale of 2.0; layer 1 of 'cache' was created with none"),
        ("kv", FP8 | {"k_descale": [1, 2, 3], "num_blocks": 4}, "block 4 cannot keep its id"),
    ],
)
def test_another_kind_of_cache_is_refused(client, saved, path, kind, options, message):
    assert_refused(target := create(client, kind, **options), path, message)
    with pytest.raises(InvalidArgument, match=message):
        saved.copy_to(target, block_ids=[4, 1])
    assert not contents(target).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_ids": [0]}, "block_ids has 1 ids; it must have one for each of the 2 blocks"),
        ({"block_ids": [0, 6]}, r"block_ids\[1\] is 6; it must be from 0 to 5"),
        ({"block_ids": [2, 2]}, "block_ids holds 2 more than once"),
        ({"block_ids": [0.5, 1]}, "it must be integers"),
        ({"progress": True}, "progress is True; it must be a function"),
        ({"timeout": -1}, "timeout is -1"),
    ],
)
def test_bad_arguments_to_load_are_refused(client, saved, path, options, message):
    assert_refused(client.create_cache_like(saved.info, "target"), path, message, **options)


def test_a_file_that_is_cut_short_or_damaged_anywhere_is_refused(client, saved, path):
    target, whole = client.create_cache_like(saved.info, "target"), path.read_bytes()
    blocks_at = len(whole) - snapshot_info(path).nbytes
    places = [*range(0, blocks_at, 3), *range(blocks_at, len(whole), 499), len(whole) - 1]
    for place in places:
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for data, message in ((whole[:place], "cut short"), (flipped, "snapshot|block")):
            path.write_bytes(data)
            with pytest.raises(InvalidArgument, match=message):
                target.load(path)
    path.write_bytes(whole + b"\0")
    assert_refused(target, path, "is no safetensors file")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, header: header.clear(), "its mqa_snapshot_version is missing"),
        (
            lambda _, header: header.update(mqa_snapshot_version="2"),
            "is '2'; this client reads '1'",
        ),
        (lambda _, header: header.update(description="[]"), "its description cannot be read"),
        (lambda tensors, _: tensors.pop("checksum"), "its tensors must be"),
        (
            lambda tensors, _: tensors.update(blocks=tensors["blocks"][1:]),
            r"its 'blocks' is .*\[2, 2",
        ),
    ],
)
def test_another_kind_of_file_is_refused(client, saved, path, change, message):
    tensors, header = parts_of(path)
    change(tensors, header)
    save_file(tensors, path, header or None)
    assert_refused(client.create_cache_like(saved.info, "target"), path, message)


def test_blocks_without_scales_are_refused_by_a_cache_with_some(client, saved, path):
    filled(create(client, "kv", "unscaled", **FP8)).save(path)
    target = client.create_cache_like(saved.info, "target")
    assert_refused(target, path, "has no k_descale; layer 1 of 'target' was created with 2.0")


def test_the_tensors_may_lie_in_any_order(client, saved, path):
    def blocks_first(header, data):
        start, size = header["blocks"]["data_offsets"][0], len(data)
        for name in ("block_ids", "checksum"):
            header[name]["data_offsets"] = [x + size - start for x in header[name]["data_offsets"]]
        header["blocks"]["data_offsets"] = [0, size - start]
        return data[start:] + data[:start]

    rewrite(path, blocks_first)
    (target := client.create_cache_like(saved.info, "target")).load(path, verify=False)
    np.testing.assert_array_equal(contents(target)[:, [4, 1]], contents(saved)[:, [4, 1]])


def test_an_error_quotes_no_control_characters_of_the_file(saved, path):
    rewrite(path, lambda header, data: header["blocks"].update(dtype="\x1b[2J\n" * 999) or data)
    with pytest.raises(InvalidArgument, match="is no safetensors file") as refusal:
        snapshot_info(path)
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < 1000


def test_a_file_that_is_overwritten_after_its_check_is_not_loaded(client, saved, path):
    def overwrite(done, total):
        if done == total // 2:
            path.write_bytes(path.read_bytes()[:-1] + b"!")

    os.utime(path, (0, 0))  # A file system's clock may be coarser than this test.
    target = client.create_cache_like(saved.info, "target")
    with pytest.raises(OSError, match="was changed while it was being read"):
        target.load(path, progress=overwrite)
    assert not contents(target).any()


def test_a_load_keeps_to_its_file_when_a_save_replaces_it(client, saved, path):
    target, expected = client.create_cache_like(saved.info, "target"), contents(saved)[:, [4, 1]]
    target.load(path, block_ids=[0, 1], progress=lambda *_: saved.save(path, block_ids=[2]))
    np.testing.assert_array_equal(contents(target)[:, :2], expected)


def interrupt():
    raise KeyboardInterrupt


def no_space(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("failure", [StaleHandle, KeyboardInterrupt, OSError])
def test_a_failed_save_leaves_the_old_file_and_no_other(saved, path, monkeypatch, failure):
    before, fail = (
        path.read_bytes(),
        {
            StaleHandle: saved.delete,
            KeyboardInterrupt: interrupt,
            OSError: lambda: monkeypatch.setattr(os, "fsync", no_space),
        }[failure],
    )
    with pytest.raises(failure) as raised:
        saved.save(path, progress=lambda done, _: done and fail())
    assert (path.read_bytes(), [*path.parent.iterdir()]) == (before, [path])
    assert failure is not OSError or str(raised.value).endswith(f"left on device: '{path}'")


def test_a_save_keeps_a_link_and_the_files_permissions(saved, path):
    (link := path.with_name("x" * 255)).symlink_to(path)
    path.chmod(0o600)
    saved.save(link, block_ids=[5])
    assert (snapshot_info(path).block_ids, path.stat().st_mode & 0o777) == ((5,), 0o600)
    assert link.is_symlink()


def test_bad_arguments_to_save_and_copy_to_are_refused(client, saved, path):
    before, folder = path.read_bytes(), path.parent
    os.mkfifo(pipe := folder / "pipe")
    for call, message in [
        (lambda: saved.save(folder), "it must be a regular file"),
        (lambda: saved.save(pipe), "it must be a regular file"),
        (lambda: saved.load(pipe), "it must be a regular file"),
        (lambda: saved.save(3), "path is 3"),
        (lambda: saved.save(path, block_ids=[1, 1]), "block_ids holds 1 more than once"),
        (lambda: saved.save(path, block_ids="all"), "the dtype of block_ids"),
        (lambda: saved.save(path, metadata={"length": 5}), r"metadata\['length'\] is a int"),
        (lambda: saved.copy_to("other"), "target is 'other'; it must be a cache"),
        (lambda: saved.copy_to(client.kv_cache("saved")), "use copy_blocks"),
        (lambda: client.create_cache_like(saved), "like is <KVCache 'saved'>"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()
    with pytest.raises(FileNotFoundError, match="missing/file'"):
        saved.save(folder / "missing" / "file")
    assert (path.read_bytes(), {*folder.iterdir()}) == (before, {path, pipe})


def test_memory_does_not_grow_with_the_snapshot(client, path, monkeypatch):
    """The server is in this process, so its messages count too."""
    monkeypatch.setattr(transfers, "CHUNK_BYTES", 1 << 17)
    cache = create(client, "kv", layers=1, num_blocks=2048)
    twin = client.create_cache_like(cache.info, "twin")
    tracemalloc.start()
    try:
        cache.save(path)
        cache.load(path)
        cache.copy_to(twin)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_asyncio_has_the_same_calls_and_a_cancelled_save_leaves_nothing(server, other, saved, path):
    async def main():
        async with AsyncClient(server.address, lane=True) as client:
            cache = await client.kv_cache("saved")
            await cache.save(path)
            copy = await client.create_cache_like(snapshot_info(path), "copy")
            await copy.load(path)
            await copy.copy_to(target)
            with pytest.raises(InvalidArgument, match="target is of an AsyncClient"):
                target.copy_to(copy)
            saving = asyncio.create_task(
                cache.save(path, block_ids=[0], progress=lambda done, _: done and saving.cancel())
            )
            with pytest.raises(asyncio.CancelledError):
                await saving

    target = other.create_cache_like(saved.info)
    asyncio.run(main())
    np.testing.assert_array_equal(contents(target), contents(saved))
    assert (len(snapshot_info(path).block_ids), [*path.parent.iterdir()]) == (6, [path])
