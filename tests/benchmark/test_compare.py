import json
from xml.etree import ElementTree

import pytest

import litert_lm as lm
from benchmarks import compare, worker


def test_a_failing_peer_loses_no_other_figure(tiny_models, tmp_path):
    sizes = ["--prefill=24", "--decode=2", "--short=8", "--context=64", "--runs=1", "--skip=cold"]
    peer = f"--peer-python={tmp_path / 'no-python'}"
    assert compare.main([str(tiny_models / "llama_f32.litertlm"), "--backend=cpu", *sizes, peer, f"--out={tmp_path}"])
    results = json.loads((tmp_path / "compare.json").read_text())
    ours, _ = results["rows"]
    assert all(ours[key] > 0 for key in ("prefill_rate", "decode_rate", "first_token_ms", "cold_host_mb"))
    assert [failure.split(" on ")[0] for failure in results["failures"]] == ["LiteRT-LM"]
    assert "Ours, CPU" in "".join(ElementTree.parse(tmp_path / "compare.svg").getroot().itertext())


def test_ratios_are_against_the_same_file():
    rates = {("a", compare.WGPU): 900.0, ("a", compare.PEER): 300.0, ("b", compare.WGPU): 50.0}
    rates |= {("b", compare.PEER): 100.0, ("c.gguf", compare.LLAMA): 450.0}
    rows = [{"model": model, "runtime": runtime, "decode_rate": rate} for (model, runtime), rate in rates.items()]
    text = compare.markdown({"rows": rows, "prefill": 1, "decode": 1, "short": 1, "context": 1})
    assert text.splitlines()[-4:] == [
        "| a | Ours, wgpu | LiteRT-LM | 3.00x |",
        "| a | Ours, wgpu | llama.cpp on c.gguf | 2.00x |",
        "| b | Ours, wgpu | LiteRT-LM | 0.50x |",
        "| b | Ours, wgpu | llama.cpp on c.gguf | 0.11x |",
    ]


def test_prompts_have_the_length_asked_for_and_differ(tiny_models):
    with lm.Engine(tiny_models / "llama_f32.litertlm", lm.Backend.CPU()) as engine:
        prompts = {worker.fresh_prompt(engine, 32) for _ in range(20)}
        assert len(prompts) == 20
        for prompt in prompts:
            with engine.create_session(apply_prompt_template=False) as session:
                session.run_prefill([prompt])
                assert session.token_count == 32


def test_short_replies_give_no_decode_rate(monkeypatch):
    monkeypatch.setattr(worker, "fresh_prompt", lambda *_: "")
    replies = iter([[0.0], [0.0, 0.001], [1.0, 1.25, 1.5]])
    monkeypatch.setattr(worker, "arrivals", lambda *_: next(replies, [0.0]))
    assert worker.decode_rate(None, 8, 3, 1) == 4
    with pytest.raises(RuntimeError, match="No reply had 3 pieces"):
        worker.decode_rate(None, 8, 3, 1)
