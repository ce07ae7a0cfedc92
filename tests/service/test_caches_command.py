"""`mqa-server caches`"""

import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from mqa_client import Client
from mqa_client.snapshots.reading import Reader
from mqa_server.cli import app
from tests.service.families import SPECS, contents, create, filled


@pytest.fixture(scope="module")
def server(lane_server):
    return lane_server


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, **variables):
        variables["MQA_ADDRESS"] = server.address
        result = CliRunner().invoke(
            app, ["caches", *arguments], env=variables, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    return run


def test_list_shows_names_as_they_are(client, run):
    odd = "[bold]a[/b] :smile: " + "x" * 100
    create(client, "kv", odd, idle_seconds=5400)
    epoch = create(client, "index", "b").info.epoch
    _, first, second = run("list").stdout.splitlines()
    assert re.fullmatch(
        rf" *{re.escape(odd)} +kv +3 +6 +73.7 kB +0:\d\d:\d\d +1:30:00 +\d+ *", first
    )
    assert re.fullmatch(rf" *b +index +3 +6 +10.4 kB +0:\d\d:\d\d +- +{epoch} *", second)
    listed = json.loads(run("list", "--json").stdout)
    assert [(x["name"], x["kind"], x["idle_seconds"]) for x in listed] == [
        (odd, "kv", 5400),
        ("b", "index", None),
    ]


def test_delete_frees_all_that_it_names_or_none(client, run):
    for kind in SPECS:
        create(client, kind, kind)
    assert run("delete", "kv", "typo", status=1).stderr == "mqa-server: no cache is named 'typo'\n"
    assert len(client.list_caches()) == 4
    run("delete", "kv", "index", "compressor", "kv")
    assert [cache.name for cache in client.list_caches()] == ["latent"]


@pytest.mark.parametrize("kind", SPECS)
def test_load_brings_back_a_cache_that_was_saved_and_deleted(client, run, kind):
    before = contents(filled(create(client, kind)))
    saving = run("save", "cache", "file", "--lane=tcp", TTY_COMPATIBLE="1")
    assert re.search("Saving .*100%", saving.stderr)
    run("delete", "cache")
    loading = run("load", "cache", "file", "--lane=shared")
    assert (loading.stdout[:15], loading.stderr) == ("Loaded 6 blocks", "")
    np.testing.assert_array_equal(contents(getattr(client, f"{kind}_cache")("cache")), before)


def test_chosen_blocks_are_saved_and_loaded(client, run):
    source, target = filled(create(client, "kv")), create(client, "kv", "target")
    run("save", "cache", "file", "--blocks=4, 0-1")
    run("load", "target", "file", "--target-blocks=3-5")
    np.testing.assert_array_equal(contents(target)[:, 3:], contents(source)[:, [4, 0, 1]])
    assert not contents(target)[:, :3].any()


def test_copy_creates_the_cache_on_another_server_with_its_scales(client, run, serve):
    source = filled(create(client, "latent", format="fp8_e4m3fn", kv_descale=[1, 0.1, 3]))
    with serve() as second, Client(second.address) as other:
        run("copy", "cache", f"--to={second.address}", "--blocks=2", "--target-blocks=0")
        target = other.latent_cache("cache")
        np.testing.assert_array_equal(contents(target)[:, 0], contents(source)[:, 2])
    assert target.info.descales == source.info.descales


def test_a_failure_is_one_line_and_leaves_the_caches_as_they_were(client, run, tmp_path):
    cache = filled(create(client, "kv"))
    cache.save("file")
    data, before = (tmp_path / "file").read_bytes(), contents(cache)
    (tmp_path / "short").write_bytes(data[:-1])
    (tmp_path / "damaged").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    for arguments, message in [
        (["load", "new", "short"], "cut short"),
        (["load", "new", "damaged"], "is damaged"),
        (["load", "cache", "damaged"], "is damaged"),
        (["load", "new", "absent"], "No such file or directory: 'absent'"),
        (["load", "new", "file", "--target-blocks=0-6"], "--target-blocks has '0-6'; .* 0 to 5"),
        (["save", "cache", "file", "--blocks=3-1"], "--blocks has '3-1'"),
        (["save", "cache", "file", "--blocks="], "--blocks has ''"),
        (["save", "cache", "absent/file"], "No such file or directory: 'absent/file'"),
    ]:
        assert re.fullmatch(f"mqa-server: .*{message}.*\n", run(*arguments, status=1).stderr)
    assert (client.list_caches(), (tmp_path / "file").read_bytes()) == ([cache.info], data)
    np.testing.assert_array_equal(contents(cache), before)


def test_an_interrupted_load_says_what_it_has_left(client, run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (cache := create(client, "kv")).save("file")
    monkeypatch.setattr(Reader, "read", interrupt)
    assert "'cache' may be partly overwritten" in run("load", "cache", "file", status=130).stderr
    assert "overwritten" not in run("load", "new", "file", status=130).stderr
    assert client.list_caches() == [cache.info]
