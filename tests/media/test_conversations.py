"""Images and audio in conversations and sessions."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import litert_lm as lm
from litert_lm.runtime.encoders import Encoders
from tests.support import media

CPU = lm.Backend.CPU()
WIDE, TALL = (lm.Content.ImageBytes(media.file_of(name)) for name in ("wide", "tall"))
SOUND = lm.Content.AudioBytes(media.file_of("sound"))


def chat_with(engine, **keywords):
    return engine.create_conversation(sampler_config=lm.SamplerConfig(top_k=1), max_output_tokens=4, **keywords)


@pytest.fixture
def runs(monkeypatch):
    """The back end of each run of an encoder's stage."""
    backends, run = [], Encoders.run
    monkeypatch.setattr(Encoders, "run", lambda self, *args: backends.append(self.backend) or run(self, *args))
    return backends


def test_an_image_is_encoded_and_prefilled_once(multimodal, runs, tmp_path):
    engine = lm.Engine(multimodal("gemma3"), CPU)
    assert engine.vision_executor_properties == lm.VisionExecutorProperties(16, 16)
    assert (engine.audio_executor_properties, runs) == (None, [])
    chat, message = chat_with(engine), lm.Contents.of("Look: ", WIDE, "What is it?")
    first = chat.send_message(message)
    before = chat.token_count
    second = chat.send_message("And?")
    assert chat._context._requests[0].prefilled_rows == second.usage.prompt_tokens - before

    (path := tmp_path / "same.png").write_bytes(WIDE.bytes)
    other = chat_with(engine)
    assert other.send_message(lm.Contents.of("Look: ", lm.Content.ImageFile(path), "What is it?")) == first
    assert other._context._requests[0].prefilled_rows == 0
    path.unlink()
    other.send_message("And?")
    assert len(runs) == 2  # the encoder and the adapter


@pytest.mark.parametrize("name", ["smolvlm", "gemma4"])
def test_a_long_conversation_equals_its_history_sent_afresh(multimodal, name):
    engine = lm.Engine(multimodal(name), CPU, max_vision_tokens_per_image=20)
    chat = chat_with(engine, system_message="Be brief.")
    for turn in range(10):
        chat.send_message(lm.Contents.of([WIDE, TALL, SOUND if name == "gemma4" else WIDE][turn % 3], f"Turn {turn}"))
    again = chat_with(engine, messages=chat.history)
    assert chat.render_message_to_string(lm.Contents.of(WIDE, "Last")).encode().count(b"Last") == 1
    for each in (chat, again):
        each.send_message("Last")
    first, second = ([token for token in each._context.tokens if token < 0] for each in (chat, again))
    assert first == second and len(first) > 100


def test_a_users_marker_stays_text(multimodal):
    chat = chat_with(engine := lm.Engine(multimodal("gemma4"), CPU))
    reply = chat.send_message(lm.Contents.of("<|ima", "ge|> <|image>", WIDE, "<|audio|>"))
    prompt = engine.detokenize([token for token in chat._context.tokens[: reply.usage.prompt_tokens] if token >= 0])
    assert "<|image|> <|image><|image><image|><|audio|>" in prompt
    assert chat._context.tokens[: reply.usage.prompt_tokens].count(*engine.tokenize("<|image>")) == 1


def test_a_template_without_images_or_a_system_role_keeps_both(multimodal):
    engine = lm.Engine(multimodal("gemma3"), CPU)
    of_parts = "{% for p in m.content %}{{ p.text or '<start_of_image>' }}{% endfor %}"
    prompts = []
    for content in ("{{ '' + m.content }}", of_parts):
        template = "{% for m in messages if m.role != 'system' %}" + content + "{% endfor %}"
        chat = chat_with(engine, chat_template=template, system_message="Rules")
        chat.send_message(lm.Contents.of(WIDE, "Hi"))
        prompts.append(chat._context.tokens)
    assert prompts[0] == prompts[1] and sum(token < 0 for token in prompts[0]) == 16
    assert engine.detokenize([token for token in prompts[0] if token >= 0]).startswith("<bos>Rules\n\n\n\n<start_of")


@pytest.mark.parametrize(
    ("message", "error", "cause"),
    [
        (lm.Contents.of(WIDE, lm.Content.ImageBytes(b"junk")), lm.InvalidArgumentError, "not an image"),
        (lm.Content.ImageFile(__file__), lm.InvalidArgumentError, "test_conversations.py: The file is not"),
        (lm.Content.ImageFile("no such.png"), lm.InvalidArgumentError, "no such.png.* cannot be read"),
        (lm.Content.AudioFile(os.devnull), lm.InvalidArgumentError, "cannot be read"),
        (lm.Content.AudioBytes(media.wav(np.zeros(0))), lm.InvalidArgumentError, "too short"),
        (lm.Contents.of(WIDE, TALL, WIDE), lm.InvalidArgumentError, "4 images, but max_num_images is 3"),
        (lm.Contents.of([SOUND] * 9), lm.ContextLengthError, "max_num_tokens"),
        ({"role": "user", "content": [{"type": "image", "blob": "a"}]}, lm.InvalidArgumentError, "base64"),
        (lm.Message.system(lm.Contents.of(WIDE)), lm.UnsupportedError, "user's message"),
    ],
    ids=range(9),
)
def test_a_refusal_leaves_the_conversation_as_it_was(multimodal, message, error, cause):
    chat = chat_with(lm.Engine(multimodal("gemma4"), CPU, 300, max_num_images=3))
    chat.send_message(lm.Contents.of(WIDE, "First"))
    untouched = chat.clone()
    with pytest.raises(error, match=cause):
        chat.send_message(message)
    assert (chat.history, chat.token_count) == (untouched.history, untouched.token_count)
    assert chat.send_message("Next") == untouched.send_message("Next")


def test_sessions_count_images_and_never_keep_half_of_one(multimodal):
    session = lm.Engine(multimodal("gemma3"), CPU, max_num_images=1).create_session()
    session.run_prefill([lm.Content.Text("See"), WIDE])
    ids = session.token_ids
    with pytest.raises(lm.InvalidArgumentError, match="max_num_images"):
        session.run_prefill(TALL)
    with pytest.raises(lm.UnsupportedError, match="no audio encoder"):
        session.run_prefill(SOUND)
    with pytest.raises(lm.InvalidArgumentError, match="inside an image"):
        session.rewind_to_step(ids.index(-1) + 3)
    assert session.token_ids == ids
    session.rewind_to_step(ids.index(-1))
    session.run_prefill(TALL)


@pytest.mark.parametrize(
    ("name", "budget", "rows"),
    [
        ("smolvlm", None, 28),
        ("smolvlm", 27, 20),
        ("smolvlm", 7, 4),
        ("gemma4", 12, 8),
        ("gemma4", 1, 1),
        ("gemma3", 99, 16),
    ],
)
def test_budgets(multimodal, name, budget, rows):
    chat = chat_with(lm.Engine(multimodal(name), CPU), visual_token_budget=budget)
    chat.send_message(WIDE)
    assert sum(token < 0 for token in chat._context.tokens) == rows


@pytest.mark.parametrize("size", [(1, 1), (900, 1), (2, 700)])
@pytest.mark.parametrize("name", ["smolvlm", "gemma4"])
def test_any_aspect_keeps_to_the_budget(multimodal, name, size):
    engine = lm.Engine(multimodal(name), CPU)
    session = engine.create_session()
    session.run_prefill(lm.Content.ImageBytes(media.saved(media.picture(*size))))
    assert 0 < session.token_ids.count(-1) <= engine.vision_executor_properties.num_tokens_per_image


def test_budgets_that_cannot_be_honoured(multimodal):
    with pytest.raises(lm.InvalidArgumentError, match="needs 16 tokens"):
        lm.Engine(multimodal("gemma3"), CPU, max_vision_tokens_per_image=15)
    with pytest.raises(lm.InvalidArgumentError, match="engine's limit of 20"):
        chat_with(lm.Engine(multimodal("gemma4"), CPU, max_vision_tokens_per_image=20), visual_token_budget=21)


def test_each_part_runs_on_its_own_back_end(multimodal, gpu_adapter, runs):
    settings = lm.EngineSettings.create_default(lm.ModelAssets(multimodal("gemma4")), CPU)
    settings.vision_executor_settings = lm.VisionExecutorSettings(CPU, lm.Backend.GPU(), 4)
    settings.audio_executor_settings = lm.AudioExecutorSettings(lm.Backend.CPU(thread_count=1))
    with lm.Engine(settings) as engine:
        session = engine.create_session()
        session.run_prefill([WIDE, SOUND])
        assert engine.audio_executor_properties == lm.AudioExecutorProperties(750, 16_000, 30)
    assert runs == ["cpu", "gpu", "cpu"]
    with pytest.raises(lm.ClosedError):
        session.run_prefill(TALL)


def test_threads_get_the_replies_that_they_would_alone(multimodal):
    messages = [lm.Contents.of(lm.Content.ImageBytes(media.saved(media.picture(40 + 9 * n))), "So?") for n in range(6)]

    def replies(mapping):
        engine = lm.Engine(multimodal("gemma3"), CPU, selected_signatures=["prefill_40", "decode"])
        return list(mapping(lambda message: chat_with(engine).send_message(message), messages))

    with ThreadPoolExecutor(6) as pool:
        assert replies(pool.map) == replies(map)


def test_model_info_names_the_modalities(multimodal):
    assert lm.ModelInfo(multimodal("gemma4")).input_modalities == lm.SupportedModalities(True, True, True, False)


@pytest.mark.parametrize(("name", "seconds", "rows"), [("gemma4", 30, 750), ("gemma4", 0.02, 1), ("gemma3n", 1.92, 13)])
def test_the_longest_and_the_shortest_clips(multimodal, name, seconds, rows):
    session = lm.Engine(multimodal(name), CPU).create_session()
    session.run_prefill(lm.Content.AudioBytes(media.wav(media.tones(seconds, 44_100), 44_100)))
    assert session.token_ids.count(-1) == rows
