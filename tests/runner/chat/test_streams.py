"""From tokens to text, a piece at a time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chats import (
    START,
)
from support.families import streamed


@given(st.text("abé😀", max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=2))
def test_a_stream_hands_out_no_part_of_a_stop_string(family, text, stops):
    tokenizer = family("qwen3").tokenizer
    ends = (text[:end] for end in range(len(text) + 1))
    seen = next((start for start in ends if any(stop in start for stop in stops)), text)
    expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
    assert streamed(tokenizer, tokenizer.encode(text), stops=stops).text == expected


@pytest.mark.parametrize(
    ("stop", "text"), [(START, "a"), (f"a{START}b", ""), (f"{START}c", "ab"), ("ab", "")]
)
def test_a_stop_string_may_hold_a_special_token(family, stop, text):
    tokenizer = family("qwen3").tokenizer
    assert streamed(tokenizer, tokenizer.encode(f"a{START}b"), stops=[stop]).text == text


@given(st.text("ab é😀", min_size=1, max_size=5), st.text("ab é😀", max_size=6))
def test_with_sentencepiece_prompt_and_text_decode_as_one(pieces, start, rest):
    prompt, new = pieces.encode(f"b{start}"), pieces.encode(f"b{rest} a")[2:]
    text = streamed(pieces, new, prompt).text
    assert pieces.decode(prompt) + text == pieces.decode(prompt + new)


def test_a_stray_byte_spoils_only_itself(pieces):
    prompt, new = pieces.encode("a"), [*"é".encode(), 0xFF, *pieces.encode("a"), 0xC3]
    assert streamed(pieces, new, prompt).text == "é\ufffd a\ufffd"


@given(st.lists(st.sampled_from([*"é😀".encode(), 0x20, 0xFF, 256, 257, 259, 260]), max_size=12))
def test_any_ids_give_text_that_can_be_sent(pieces, ids):
    text = streamed(pieces, ids, pieces.encode("a")).text
    assert text.encode().count(b"a") == sum(token in (257, 259) for token in ids)
