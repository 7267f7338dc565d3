import json

import pytest

import litert_lm as lm
from litert_lm.benchmark.__main__ import main


@pytest.fixture
def model(tiny_models):
    return tiny_models / "llama_f32.litertlm"


def test_counts_are_exact_on_every_run(model, backend):
    with lm.Benchmark(model, getattr(lm.Backend, backend.upper())(), 12, 40) as benchmark:
        first, second = benchmark.run(), benchmark.run()
    for info in (first, second):
        assert (info.last_prefill_token_count, info.last_decode_token_count) == (12, 40)
        assert info.time_to_first_token_in_second > info.prefill_turns[0].seconds > 0
    assert first.init_time_in_second == second.init_time_in_second  # one engine


def test_outside_a_block_each_run_loads_the_model(model):
    benchmark = lm.Benchmark(model, lm.Backend.CPU(), 4, 2)
    assert benchmark.run().init_time_in_second != benchmark.run().init_time_in_second


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"prefill_tokens": -1}, lm.InvalidArgumentError),
        ({"max_num_tokens": 16, "prefill_tokens": 12, "decode_tokens": 12}, lm.ContextLengthError),
        ({"enable_ynnpack": True}, lm.UnsupportedError),
    ],
)
def test_refusals(model, keywords, error):
    with pytest.raises(error):
        lm.Benchmark(model, lm.Backend.CPU(), **keywords).run()


def test_command_line(model, tmp_path, capsys):
    sizes = ["--benchmark_prefill_tokens=9", "--benchmark_decode_tokens=5"]
    main(["--benchmark", "--backend=cpu", f"--model_path={model}", *sizes, f"--json={tmp_path / 'out.json'}"])
    assert "Time to first token" in capsys.readouterr().out
    written = json.loads((tmp_path / "out.json").read_text())["benchmark"]
    assert (written["last_prefill_token_count"], written["last_decode_token_count"]) == (9, 5)


def test_command_line_errors_are_one_line(model, tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*missing\.litertlm"):
        main([f"--model_path={tmp_path / 'missing.litertlm'}", "--backend=cpu"])
    with pytest.raises(SystemExit, match=r"needs Backend\.GPU"):
        main([f"--model_path={model}", "--backend=cpu", "--profile"])
