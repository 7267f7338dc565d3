"""What a checkpoint's folder says about text."""

import json

import pytest

import litert_lm as lm
from litert_lm.errors import ModelFormatError, ModelNotFoundError
from litert_lm.loading import GraphOptions, open_model
from litert_lm.loading.model import SamplerDefaults
from tests.support import cases
from tests.support.checkpoints import edit_json, tiny_checkpoint


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path, "llama")


@pytest.mark.parametrize("name", cases.TOKENIZER_CONFIGS)
def test_a_sentencepiece_model_with_added_tokens_gives_transformers_ids(name, tiny_models, tmp_path):
    tokenizer = open_model(cases.sentencepiece_checkpoint(tiny_models, tmp_path, name)).load_tokenizer()
    assert [tokenizer.encode(text) for text in cases.TOKENIZER_TEXTS] == cases.references()[f"tokenizer {name}"]
    assert tokenizer.decode(tokenizer.encode("naïve 河 <think>🌊")).replace("> ", ">") == "naïve 河 <think>🌊"


def test_the_start_token(folder):
    assert open_model(folder).text.start_token == "<bos>"  # the template opens with it
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages }}")
    assert open_model(folder).text.start_token is None
    adding = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<pad>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "special_tokens": {"<pad>": {"id": "<pad>", "ids": [0], "tokens": ["<pad>"]}},
    }
    for processor in adding, {"type": "Sequence", "processors": [{"type": "ByteLevel"}, adding]}:
        edit_json(folder / "tokenizer.json", post_processor=processor)
        assert open_model(folder).text.start_token == (0,)


def test_smollm2_wants_no_start_token(smollm2):
    text = open_model(smollm2).text
    assert (text.start_token, text.stop_tokens) == (None, ((2,), "<|im_end|>"))


def test_stop_tokens_and_sampler(folder):
    assert open_model(folder).text.stop_tokens == ((1,), "<eos>")
    edit_json(folder / "generation_config.json", eos_token_id=[4, 0], temperature=0.6, top_p=0.9)
    model = open_model(folder)
    assert model.text.stop_tokens == ((4,), (0,), "<eos>")
    assert model.sampler == SamplerDefaults()
    edit_json(folder / "generation_config.json", do_sample=True)
    assert open_model(folder).sampler == SamplerDefaults(top_k=50, top_p=0.9, temperature=0.6)


def test_the_rest_of_the_generation_config(folder, caplog):
    def reply(**fields):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": -1} | fields))
        return lm.Engine(folder, lm.Backend.CPU()).generate("Hello", max_output_tokens=12)

    greedy = reply(repetition_penalty=1.0)
    assert reply(do_sample=True, temperature=5.0) != greedy
    assert reply(do_sample=True, temperature=5.0, min_p=1.0) == reply(do_sample=True, top_p=0) == greedy
    assert reply(stop_strings=[greedy[3:6]]) == greedy.partition(greedy[3:6])[0]
    assert not caplog.text
    reply(repetition_penalty=1.1)
    assert "repetition_penalty, which is not applied" in caplog.text


def test_where_the_template_comes_from(folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named, eos_token={"content": "<|im_end|>"})
    text = open_model(folder).text
    assert (text.chat_template, text.special_tokens["eos_token"]) == ("plain", "<|im_end|>")
    (folder / "chat_template.jinja").write_text("file")
    assert open_model(folder).text.chat_template == "file"


def test_files_saved_on_windows(folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token }}\n{{ messages }}\n")
    clean = open_model(folder)
    ids = clean.load_tokenizer().encode("a b\nc")
    for path in *folder.glob("*.json"), folder / "chat_template.jinja":
        text = json.dumps(json.loads(path.read_bytes()), indent=1) if path.suffix == ".json" else path.read_text()
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    model = open_model(folder)
    assert model.text == clean.text
    assert model.load_tokenizer().encode("a b\nc") == ids
    assert model.load_graph(GraphOptions()).output.shape == (320,)


@pytest.mark.parametrize(("name", "message"), [("tokenizer.json", "has no tokenizer"), ("config.json", "is missing")])
def test_a_missing_file(name, message, folder):
    (folder / name).unlink()
    with pytest.raises(ModelNotFoundError, match=message):
        open_model(folder)


@pytest.mark.parametrize("content", [b'{"a": ', b"[1]", b"\xff\xfe{", b"[" * 100_000], ids=lambda text: str(text[:6]))
def test_a_damaged_config(content, folder):
    (folder / "config.json").write_bytes(content)
    with pytest.raises(ModelFormatError, match=r"config\.json"):
        open_model(folder)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "generation_config.json"])
def test_a_link_to_nothing_is_not_an_absent_file(folder, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(folder / "blobs" / "gone")
    with pytest.raises(ModelNotFoundError, match=name):
        open_model(folder)


def test_an_adapter_beside_the_model_is_mentioned(folder, caplog):
    (folder / "adapter_config.json").write_text("{}")
    open_model(folder)
    assert "LoraConfig" in caplog.text
