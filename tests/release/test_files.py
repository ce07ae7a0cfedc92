"""The files that 0.1.0 wrote or read open whole."""

import json
import pickle
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from mqa_client import Client
from mqa_server import Config
from mqa_server.cli import app
from tests.release import RELEASED, blocks
from tests.support import assert_attention

TUNING_TABLE = RELEASED / "tuning.json"
TUNED = json.loads(TUNING_TABLE.read_text())["entries"]


@pytest.mark.parametrize("name", blocks.KINDS)
def test_exported_blocks_import_and_give_the_same_answer(client, name):
    with np.load(RELEASED / "blocks.npz") as file:
        stored, version, answer = (
            file[f"{name} {part}"] for part in ("blocks", "version", "answer")
        )
    kind, place = blocks.KINDS[name], {"layer": 0, "block_ids": blocks.BLOCK_IDS}
    cache = blocks.create(client, kind)
    cache.import_blocks(**place, blocks=stored, block_format_version=int(version))

    np.testing.assert_array_equal(cache.export_blocks(**place), stored)
    if kind in blocks.INDEX_KINDS:
        np.testing.assert_array_equal(blocks.read(cache, kind), answer)
    else:
        assert_attention(blocks.read(cache, kind), answer)


def test_a_config_file_declares_the_same_caches(serve):
    expected = json.loads((RELEASED / "caches.json").read_text())
    with serve(config_file=RELEASED / "caches.toml") as server, Client(server.address) as client:
        caches = {cache.name: cache for cache in client.list_caches()}
    assert caches.keys() == expected.keys()
    for name, then in expected.items():
        cache = caches[name]
        spec = {field: getattr(cache.spec, field) for field in then["spec"]}
        assert {"layers": cache.layers, "num_blocks": cache.num_blocks, "spec": spec} == then


def call_that_fits(client, entry):
    operation, rows, heads = entry["operation"], entry["rows"], entry["heads"]
    create = client.create_kv_cache if operation == "attend" else client.create_index_cache
    cache = create("tuned", layers=1, num_blocks=1, **entry["cache"])
    weights = {"weights": np.ones((rows, heads))}
    result = getattr(cache, operation)(
        layer=0,
        q=np.ones((rows, heads, cache.info.spec.head_dim)),
        block_tables=np.zeros((rows, entry["longest"] // cache.info.spec.block_size), int),
        context_lens=[entry["longest"]] * rows,
        **{"logits": weights, "select": weights | {"k": 16}, "attend": {}}[operation],
    )
    cache.delete()
    return result


def test_each_entry_of_a_tuning_table_is_followed(serve):
    with serve(tuning_table=TUNING_TABLE) as server, Client(server.address) as client:
        for entry in TUNED:
            choice = "split_kv" if "split_kv" in entry else "schedule"
            assert getattr(call_that_fits(client, entry), choice) == entry[choice], entry


def test_tune_adds_to_a_tuning_table_and_keeps_its_entries(serve, tmp_path):
    table = shutil.copy(TUNING_TABLE, tmp_path)
    shape = ["--heads=4", "--context=64", "--k=4", "--split-kv=2", "--repeats=1", "--warmup=1"]
    with serve() as server:
        command = ["tune", f"--address={server.address}", f"--output={table}", *shape]
        result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, result.output
    entries = json.loads((tmp_path / TUNING_TABLE.name).read_text())["entries"]
    assert [entry for entry in entries if entry["heads"] != 4] == TUNED
    assert len(entries) == len(TUNED) + 1


def fields(value, path=""):
    """The path and type of each leaf of a JSON document."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[]")}
    return {(path, "null" if value is None else type(value).__name__)}


@pytest.mark.xdist_group("selftest")
def test_what_reads_a_released_selftest_report_reads_todays(cpu_selftest):
    """Nothing here opens a report again, so the promise is to its users' readers."""
    released, (_, today) = json.loads((RELEASED / "selftest.json").read_text()), cpu_selftest
    assert today["version"] == released["version"]
    assert {path for path, _ in fields(released)} <= {path for path, _ in fields(today)}
    assert {field for field in fields(released) if field[1] != "null"} <= fields(today)

    def cases(report):
        return {(case["group"], case["name"], case["backend"]) for case in report["cases"]}

    assert cases(released) <= cases(today)


def test_config_is_still_found_in_its_released_module():
    assert pickle.loads(b"cmqa_server.config\nConfig\n.") is Config
