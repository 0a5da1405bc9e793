import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferry.gpt2.sample import Stream
from ferry_tokenize.bpe import Bpe
from support import gpt2

BPE = Bpe.load(gpt2.MODEL)


def pieces(tokens, stop=""):
    stream = Stream(BPE, stop)
    return [*map(stream.add, tokens), stream.finish()]


def test_a_character_of_several_tokens_comes_out_whole():
    tokens = BPE.encode("“你🙂")
    assert len(tokens) > 3
    assert list(filter(None, pieces(tokens))) == ["“", "你", "🙂"]


@given(st.lists(st.integers(0, BPE.size - 1), max_size=30))
def test_any_tokens_stream_to_what_they_decode_to(tokens):
    assert "".join(pieces(tokens)) == BPE.decode(tokens)


@given(st.text("abé ", max_size=20), st.text("abé ", min_size=1, max_size=4))
def test_text_ends_before_the_first_stop_however_it_overlaps_itself(text, stop):
    assert "".join(pieces(BPE.encode(text), stop)) == text.partition(stop)[0]


@pytest.mark.parametrize("marker", [[BPE.end_of_text], BPE.encode("<|endoftext|>")])
def test_end_of_text_stops_a_sample_as_one_token_or_in_pieces(marker):
    assert "".join(pieces([*BPE.encode("one<|"), *marker, *BPE.encode("two")], "<|endoftext|>")) == "one<|"


def test_only_what_could_begin_the_stop_is_held_back():
    stream = Stream(BPE, "<|end")
    assert "".join(map(stream.add, BPE.encode("a <| b <|e"))) == "a <| b "
    assert stream.finish() == "<|e"


def test_an_id_past_the_vocabulary_is_a_replacement_character():
    assert "".join(pieces([BPE.size])) == "\ufffd"
