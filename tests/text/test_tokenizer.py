import io

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from litert_lm import InvalidArgumentError, ModelFormatError
from litert_lm.text.literal import Guard, encode_marked
from litert_lm.text.stops import Holdback, Stops, resolve_stops
from litert_lm.text.tokenizer import Detokenizer, from_json, from_sentencepiece
from tests.support.chat import TOKENIZER, tokenizer_json

quick = settings(max_examples=60, derandomize=True, deadline=None)
tricky_text = st.lists(st.sampled_from([*"<> \n\0é😀世a", "<bos>", "<end_of_turn>", "end_of_turn", "<0x41>"])).map(
    "".join
)


@pytest.fixture(scope="module")
def proto(tiny_models):
    return (tiny_models / "gemma3_f32_sp.hf/tokenizer.model").read_bytes()


@pytest.fixture(scope="module", params=["json", "sentencepiece"])
def tokenizer(request, proto):
    return TOKENIZER if request.param == "json" else from_sentencepiece(proto)


@quick
@given(text=tricky_text)
def test_streamed_text_equals_the_original(tokenizer, text):
    ids = tokenizer.encode(text)
    assert "".join(map(Detokenizer(tokenizer).push, ids)) == tokenizer.decode(ids) == text


def test_a_character_arrives_with_its_last_byte(tokenizer):
    assert list(map(Detokenizer(tokenizer).push, tokenizer.encode("😀"))) == ["", "", "", "😀"]


@quick
@given(text=tricky_text)
def test_guarded_text_is_kept_and_has_no_control_token(tokenizer, text):
    ids = encode_marked(tokenizer, Guard(tokenizer, tokenizer.control_tokens)(text))
    assert tokenizer.decode(ids) == text
    assert set(ids).isdisjoint(tokenizer.control_tokens.values())
    if "<bos>" not in text and "<end_of_turn>" not in text:
        assert ids == tokenizer.encode(text)


def test_look_alikes_do_not_normalise_into_a_control_token():
    tokenizer = from_json(tokenizer_json(normalizer={"type": "NFKC"}))
    text, think = "＜think＞", tokenizer.markers["<think>"]
    assert tokenizer.encode(text) == [think]
    assert think not in encode_marked(tokenizer, Guard(tokenizer, tokenizer.control_tokens)(text))


def test_control_tokens_are_told_from_markup():
    assert {"<tool_call>", "<think>", '<|"|>'} <= TOKENIZER.control_tokens.keys()
    assert "<table>" not in TOKENIZER.control_tokens


def test_special_tokens_are_recognised(tokenizer, proto):
    assert tokenizer.encode("<bos><end_of_turn>") == [2, 5]
    extended = from_sentencepiece(proto, {"<|end|>": 600})
    assert extended.encode("a<|end|>") == [*extended.encode("a"), 600]
    assert extended.decode([600]) == "<|end|>"


def test_a_continuation_gets_no_leading_space():
    model = io.BytesIO()
    options = {"vocab_size": 270, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a cat sat"] * 9), model_writer=model, **options)
    tokenizer = from_sentencepiece(model.getvalue())
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("cat"))) == b" cat"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("cat", continuation=True))) == b"cat"
    assert tokenizer.decode(tokenizer.encode("a cat</s>sat")) == "a cat</s>sat"


def test_a_stored_truncation_is_ignored():
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    assert len(from_json(tokenizer_json(truncation=truncation)).encode("12345")) == 5


def test_bad_input_is_refused(tokenizer):
    for ids in ([-1], [tokenizer.vocabulary_size]):
        with pytest.raises(InvalidArgumentError, match="outside the vocabulary"):
            tokenizer.decode(ids)
    with pytest.raises(InvalidArgumentError, match="not valid Unicode"):
        tokenizer.encode("\ud800")
    with pytest.raises(ModelFormatError):
        from_json("{")
    with pytest.raises(ModelFormatError):
        from_sentencepiece(b"<html>")


def test_a_stop_string_in_two_pieces_and_a_false_start():
    holdback = Holdback(["\nUser:"])
    assert [holdback.push(text) for text in ["a\nUs", "e it\n", "Us", "er: b"]] == ["a", "\nUse it", "", ""]
    assert (holdback.found, holdback.rest) == ("\nUser:", " b")


@quick
@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_holdback_equals_cutting_the_whole_text(pieces, stop):
    holdback = Holdback([stop])
    text = "".join(holdback.push(piece) for piece in pieces if not holdback.found) + holdback.flush()
    assert text == "".join(pieces).partition(stop)[0]


def test_the_converters_stops_reduce_to_their_control_token():
    specs = ["<|im_end|>\n", ".<|im_end|>\n", (1,), tuple(TOKENIZER.encode("\nUser:"))]
    assert resolve_stops(specs, TOKENIZER) == Stops(frozenset([1, TOKENIZER.markers["<|im_end|>"]]), ("\nUser:",))
