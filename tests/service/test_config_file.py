"""Caches declared in a TOML file."""

import re
from dataclasses import asdict

import pytest

from mqa_client import Client
from mqa_kernels import InvalidArgument
from mqa_server.config.cache_file import declared_caches
from mqa_server.operations.family import CallShape
from tests.support import ROOT

INDEX = 'version = 1\n[[index_caches]]\nname = "a"\nlayers = 2\nnum_blocks = 3\n'
KV = '[[kv_caches]]\nname = "b"\nlayers = 1\nnum_blocks = 4\nkv_heads = 2\nhead_dim = 64\n'
BOTH = INDEX + KV


@pytest.fixture
def path(tmp_path):
    return tmp_path / "caches.toml"


def test_every_key_reaches_its_field(path):
    path.write_text(
        INDEX
        + 'format = "fp8_e4m3fnuz"\nlayout = "shuffled"\nhead_dim = 64\nblock_size = 16\n'
        + 'key_scales = "exact"\n'
        + 'warm = [{heads = 8, q_dtype = "fp8_e4m3fn", q_scales = true}, {heads = 4}]\n'
        + KV
        + 'dtype = "fp8_e4m3fn"\nlayout = "shuffled_keys"\nblock_size = 32\ntoken_scales = true\n'
        + '[[kv_caches.warm]]\nheads = 4\ntokens_dtype = "float16"\nsinks = true\n'
    )
    index, kv = declared_caches(path)
    assert (index.name, index.layers, index.num_blocks) == ("a", 2, 3)
    assert asdict(index.spec) == {
        "format": "fp8_e4m3fnuz",
        "layout": "shuffled",
        "head_dim": 64,
        "block_size": 16,
        "key_scales": "exact",
    }
    assert index.warm == [
        CallShape(heads=8, q_dtype="fp8_e4m3fn", q_scales=True),
        CallShape(heads=4),
    ]
    assert asdict(kv.spec) == {
        "dtype": "fp8_e4m3fn",
        "layout": "shuffled_keys",
        "kv_heads": 2,
        "head_dim": 64,
        "block_size": 32,
        "token_scales": True,
    }
    assert kv.warm == [CallShape(heads=4, tokens_dtype="float16", sinks=True)]


def test_a_file_may_declare_nothing(path):
    path.write_text("version = 1")
    assert declared_caches(path) == []


def test_a_file_saved_on_windows_reads_the_same(path):
    path.write_text(BOTH)
    clean = declared_caches(path)
    path.write_text(BOTH, encoding="utf-8-sig", newline="\r\n")
    assert declared_caches(path) == clean
    assert [cache.name for cache in clean] == ["a", "b"]


@pytest.mark.parametrize("word", ["version", "kv_caches", "kv_heads", "bfloat16", "float16"])
def test_another_letter_case_is_named(path, word):
    text = BOTH + 'dtype = "bfloat16"\nwarm = [{heads = 2, q_dtype = "float16"}]'
    path.write_text(re.sub(rf"\b{word}", word.upper(), text))
    with pytest.raises(InvalidArgument, match=f"(?i){word}.*letter case matters"):
        declared_caches(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "version is missing"),
        ("version = 2\nnew_key = 1", "version is 2"),
        ("version = true", "version is True"),
        ("version = 1\nlayers = = 2", "line 2"),
        ("version = 1\n[[caches]]", "a key is 'caches'"),
        ("version = 1\n[kv_caches]", "it must be [[kv_caches]] tables"),
        (INDEX + "kv_heads = 8", "index_caches[0]: a key is 'kv_heads'"),
        (INDEX + "[[index_caches]]", "index_caches[1]: name is missing"),
        (BOTH.replace("head_dim = 64", ""), "kv_caches[0]: head_dim is missing"),
        (BOTH.replace('"b"', '"a"'), "kv_caches[0]: name is 'a', which index_caches[0] has too"),
        (INDEX.replace('"a"', "7"), "index_caches[0]: name is 7; it must be a string"),
        (INDEX.replace('"a"', '""'), "index_caches[0]: name is ''"),
        (INDEX.replace("layers = 2", "layers = 0"), "index_caches[0]: layers is 0"),
        (INDEX + 'head_dim = "64"', "head_dim is '64'; it must be an integer"),
        (INDEX + "block_size = true", "block_size is True; it must be an integer"),
        (INDEX + "block_size = 64.0", "block_size is 64.0; it must be an integer"),
        (INDEX + "block_size = 4294967296", "block_size is 4294967296"),
        (INDEX + "block_size = 0", "index_caches[0]: block_size is 0"),
        (INDEX + 'format = "fp8"', "format is 'fp8'; it must be one of 'fp8_e4m3fn'"),
        (INDEX + "layout = 2", "index_caches[0]: layout is 2"),
        (BOTH + 'dtype = "int8"', "dtype is 'int8'; it must be one of 'bfloat16'"),
        (BOTH + "token_scales = 1", "token_scales is 1; it must be true or false"),
        (INDEX + "warm = {heads = 8}", "warm is {'heads': 8}; it must be a list"),
        (INDEX + "warm = [8]", "warm[0]: the value is 8; it must be an object"),
        (INDEX + "warm = [{heads = 8}, {}]", "index_caches[0]: warm[1]: heads is missing"),
        (INDEX + "warm = [{head = 8}]", "warm[0]: a key is 'head'"),
        (BOTH + "warm = [{heads = 3}]", "kv_caches[0]: warm[0]: heads is 3"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_mistake_is_refused_with_its_place(path, text, message):
    path.write_text(text)
    with pytest.raises(InvalidArgument, match=f"^{re.escape(str(path))}: .*{re.escape(message)}"):
        declared_caches(path)


def test_a_file_that_cannot_be_read_is_refused(path):
    with pytest.raises(InvalidArgument, match=r"caches\.toml: cannot be read: No such file"):
        declared_caches(path)
    path.write_text(INDEX, encoding="utf-16")
    with pytest.raises(InvalidArgument, match=r"caches\.toml: is not TOML in UTF-8"):
        declared_caches(path)


def test_the_documented_file_is_valid(path):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/warmup.md").read_text(), re.DOTALL)
    path.write_text(text)
    assert [cache.name for cache in declared_caches(path)] == ["dsv4", "gpt-oss"]


def test_a_server_starts_with_its_caches_and_the_clients_defaults(serve, path):
    path.write_text(INDEX + "warm = [{heads = 8}]\n" + KV + "warm = [{heads = 4}]")
    with serve(config_file=path) as server, Client(server.address) as client:
        client.create_index_cache("c", layers=2, num_blocks=3)
        client.create_kv_cache("d", layers=1, num_blocks=4, kv_heads=2, head_dim=64)
        caches = [(cache.spec, cache.layers, cache.num_blocks) for cache in client.list_caches()]
    assert caches[:2] == caches[2:]
