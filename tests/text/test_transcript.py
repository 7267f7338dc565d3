from hypothesis import given, settings
from hypothesis import strategies as st

from litert_lm.text.tokenizer import from_json
from litert_lm.text.transcript import Transcript
from tests.support.chat import TOKENIZER, tokenizer_json

texts = st.lists(st.sampled_from(["he", "llo", "\n", " ", "a", "😀", "<turn|>", "<|turn>", "<think>", "<"])).map(
    "".join
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 12), texts), max_size=5))
def test_rewritten_prompts_tokenise_as_a_whole_text_does(edits):
    transcript = Transcript(TOKENIZER, [2])
    for removed, added in edits:
        text = transcript.text[: max(0, len(transcript.text) - removed)] + added
        transcript = transcript.with_prompt(text)
        assert transcript.ids == [2, *TOKENIZER.encode(text)]


def test_dropping_every_reply_does_not_tokenise_old_turns_again(monkeypatch):
    transcript, text, thought = Transcript(TOKENIZER, []), "", TOKENIZER.encode("<think>hm</think>a")
    lengths, encode = [], TOKENIZER._encode
    monkeypatch.setattr(TOKENIZER, "_encode", lambda text: lengths.append(len(text)) or encode(text))
    for _ in range(20):
        transcript = transcript.with_prompt(text + "<|turn>q<|turn>").with_reply(thought)
        text += "<|turn>q<|turn>a"
    assert max(lengths) < 30


def test_an_end_of_turn_token_swallows_the_newline_after_it_as_phi_3s_does():
    tokenizer = from_json(tokenizer_json().replace('"rstrip": false', '"rstrip": true'))
    transcript = Transcript(tokenizer, []).with_prompt("<|turn>\n").with_reply(tokenizer.encode("a<turn|>"))
    assert transcript.with_prompt("<|turn>\na<turn|>\nb").ids == tokenizer.encode("<|turn>a<turn|>b")
