"""From files to logits, against transformers and Google's runtime."""

import lzma
import os

import numpy as np
import pytest

import litert_lm as lm
from tests.support import media
from tests.support.checkpoints import edit_json
from tests.support.models import FIXTURES, golden

EXACT = lm.ActivationDataType.FLOAT32
THOROUGH = bool(os.environ.get("LITERT_LM_THOROUGH"))
GREEDY = lm.SamplerConfig(top_k=1)


def content(part):
    return (lm.Content.AudioBytes if part == "sound" else lm.Content.ImageBytes)(media.file_of(part))


def scores(engine, prompt):
    with engine.create_session() as session:
        session.run_prefill(prompt)
        return session.token_count, session.run_text_scoring([media.TARGET]).token_scores[0]


def tiny_prompt(parts):
    return ["<|im_start|>user:", *map(content, parts), f"{media.QUESTION}<|im_end|><|im_start|>assistant:"]


@pytest.mark.parametrize("case", media.CASES)
def test_tiny_models_match_transformers(multimodal, backend, device, case):
    if (backend, case) == ("gpu", "smolvlm") and not THOROUGH:
        pytest.skip("Gemma 3 has the same encoder; set LITERT_LM_THOROUGH=1")
    (name, parts), expected = media.CASES[case], media.references()[case]
    with lm.Engine(multimodal(name), device, 512, activation_data_type=EXACT) as engine:
        count, ours = scores(engine, tiny_prompt(parts))
        assert count == expected["prompt_tokens"]
        np.testing.assert_allclose(ours, expected["scores"], atol=2e-4)

        chat = engine.create_conversation(sampler_config=GREEDY, max_output_tokens=len(expected["reply"]))
        reply = chat.send_message(lm.Contents.of(*map(content, parts), media.QUESTION))
        assert reply.usage.prompt_tokens == count
        assert chat._context.tokens[count:] == expected["reply"]


@pytest.mark.parametrize("case", media.CASES if THOROUGH else ["gemma4-audio"])
def test_the_default_precision_stays_close(multimodal, gpu_adapter, case):
    name, parts = media.CASES[case]
    with lm.Engine(multimodal(name), lm.Backend.GPU(), 512) as engine:
        np.testing.assert_allclose(scores(engine, tiny_prompt(parts))[1], media.references()[case]["scores"], atol=0.02)


@pytest.mark.parametrize("rows", [16, 23])
def test_a_prefill_chunk_never_cuts_an_image(multimodal, rows):
    signatures = [f"prefill_{rows}", "decode"]
    with lm.Engine(multimodal("gemma3"), lm.Backend.CPU(), selected_signatures=signatures) as engine:
        ours = scores(engine, tiny_prompt(media.CASES["gemma3"][1]))[1]
    np.testing.assert_allclose(ours, media.references()["gemma3"]["scores"], atol=2e-4)


def test_a_chunk_that_cannot_hold_an_image_is_refused(multimodal):
    engine = lm.Engine(multimodal("gemma3"), lm.Backend.CPU(), selected_signatures=["prefill_8", "decode"])
    with pytest.raises(lm.InvalidArgumentError, match="prefill_batch_sizes"):
        engine.create_session().run_prefill(content("wide"))


@pytest.mark.parametrize(("layout", "budget"), [("whole", 64), ("tiled", None)])
def test_smolvlm_matches_transformers(layout, budget):
    if layout == "tiled" and not THOROUGH:
        pytest.skip("thirteen tiles take long on a CPU; set LITERT_LM_THOROUGH=1")
    expected, image = (
        media.references()[f"SmolVLM {layout}"],
        lm.Content.ImageBytes(media.saved(media.picture(640, 400))),
    )
    with lm.Engine(media.SMOLVLM, max_vision_tokens_per_image=budget, activation_data_type=EXACT) as engine:
        count, ours = scores(engine, ["<|im_start|>User:", image, f"{media.QUESTION}<end_of_utterance>\nAssistant:"])
        reply = engine.create_conversation(max_output_tokens=16).send_message(lm.Contents.of(image, media.QUESTION))
    assert count == reply.usage.prompt_tokens == expected["prompt_tokens"]
    np.testing.assert_allclose(ours, expected["scores"], atol=2e-3)


def test_a_gemma_3_file_gives_googles_reply(tiny_models, device):
    expected = golden(tiny_models, "gemma3_vision_int8")["chat_image"]
    message = lm.Contents.of(lm.Content.ImageFile(str(FIXTURES / "noise.png")), "the river")
    with lm.Engine(tiny_models / "gemma3_vision_int8.litertlm", device) as engine:
        reply = engine.create_conversation(sampler_config=GREEDY, max_output_tokens=24).send_message(message)
    assert reply == expected["reply"]


@pytest.fixture(scope="module")
def gemma4_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gemma4") / "model.litertlm"
    path.write_bytes(lzma.decompress((FIXTURES / "gemma4-media.litertlm.xz").read_bytes()))
    return path


@pytest.mark.parametrize("case", media.FILE_CASES)
def test_a_gemma_4_file_matches_its_checkpoint_in_transformers(gemma4_file, backend, device, case):
    if backend == "gpu" and not THOROUGH:
        pytest.skip("its many generic kernels compile slowly; set LITERT_LM_THOROUGH=1")
    with lm.Engine(gemma4_file, device, activation_data_type=EXACT) as engine:
        session = engine.create_session()
        session.run_prefill(tiny_prompt(media.FILE_CASES[case][1]))
        # The file closes with an embedding, whose per-layer input is not the closing token's. Use the token.
        tokens = session._context.tokens
        closing = max(at for at, token in enumerate(tokens) if token < 0)
        (tokens[closing],) = engine.tokenize("<image|>" if case == "file-image" else "<audio|>")
        count, ours = len(tokens), session.run_text_scoring([media.TARGET]).token_scores[0]
    assert count == media.references()[case]["prompt_tokens"]
    np.testing.assert_allclose(ours, media.references()[case]["scores"], atol=2e-4)


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (content("wide"), ("\ufffd\ufffd1J e", 95)),
        (lm.Content.AudioBytes(media.wav(media.tones(9.5))), ("\ufffd" * 5 + "Ψ\ufffdaw<|image>\ufffd\ufffd", 279)),
    ],
    ids=["image", "audio in two stretches"],
)
def test_a_gemma_4_file_gives_googles_reply(gemma4_file, part, expected):
    """The text and the token count are what litert-lm-api 0.20.1 gives."""
    chat = lm.Engine(gemma4_file, lm.Backend.CPU()).create_conversation(sampler_config=GREEDY, max_output_tokens=12)
    reply = chat.send_message(lm.Contents.of(part, media.QUESTION))
    assert (str(reply), chat.token_count) == expected


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gemma4", {"text_config": {"use_bidirectional_attention": "vision"}}, "use_bidirectional_attention"),
        ("gemma4", {"audio_config": {"attention_context_right": 2}}, "attention_context_right"),
        ("gemma3", {"vision_config": {"num_hidden_layers": 1}}, "does not use"),
        ("gemma3", {"vision_config": {"image_size": 64}}, "image_size"),
        ("smolvlm", {"vision_config": {"patch_size": "4"}}, "patch_size"),
    ],
)
def test_a_tower_that_would_be_wrong_is_refused_and_text_still_works(tmp_path, name, change, cause):
    ((section, fields),) = change.items()
    folder = media.multimodal_model(tmp_path, name)
    edit_json(folder / "config.json", **{section: media.MULTIMODAL[name][section] | fields})
    chat = lm.Engine(folder, lm.Backend.CPU()).create_conversation(max_output_tokens=2)
    with pytest.raises((lm.UnsupportedModelError, lm.ModelFormatError), match=cause):
        chat.send_message(content("sound" if section == "audio_config" else "wide"))
    assert chat.send_message("Hello").usage.completion_tokens
