"""The accuracy and speed benchmarks, at sizes that take seconds on a CPU."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks import accuracy, generate
from mqa_client import KVStep
from tests.attach.models import VOCABULARY, random_model


def table(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_a_dry_run_checks_and_times_each_workload(capsys):
    generate.main(["--dry-run"])
    rows = table(capsys)
    assert [row["Work"] for row in rows] == list(generate.WORKLOADS)
    for row in rows:
        assert 0 < float(row["Logit error"]) < 0.03
        assert min(float(row["Decode: local"]), float(row["Decode: served"])) > 0


def test_a_wrong_answer_is_not_timed(client, monkeypatch):
    attend, model = KVStep.attend, generate.random_llama(generate.TINY, "cpu")
    monkeypatch.setattr(KVStep, "attend", lambda step, **call: attend(step, **call, window=8))
    with pytest.raises(AssertionError, match="the served model has a relative error"):
        generate.measure(model, client, generate.Workload(batch=1, prompt=32))


def test_accuracy_has_transformers_perplexity_and_tells_the_formats_apart(tmp_path, capsys):
    model, tokens = random_model("llama"), torch.randint(VOCABULARY, (2, 41))
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text(" ".join(map(str, tokens.flatten().tolist())))

    sizes = ["--batch=2", "--context=40", "--steps=6"]
    accuracy.main([f"--model={tmp_path}", f"--text={text}", "--device=cpu", *sizes])
    local, *served = table(capsys)
    loss = model(tokens, labels=tokens.masked_fill(torch.arange(41) < 41 - 6, -100)).loss
    assert float(local["Perplexity"]) == pytest.approx(float(loss.exp()), rel=1e-4)
    assert local["Same greedy token"] == "12 of 12"
    divergence = {(x["Cache"], x["Decode kernel"]): float(x["KL from local"]) for x in served}
    for kernel in accuracy.KERNELS:
        assert 10 * abs(divergence["bfloat16", kernel]) < divergence["fp8_e4m3fn", kernel] < 1e-3
