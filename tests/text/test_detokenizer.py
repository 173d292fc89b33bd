import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from omnirt.text.detokenizer import Detokenizer, decode_vocabulary, token_bytes


def stream(pieces, stop=()):
    detokenizer = Detokenizer(lambda ids: b"".join(pieces[n] for n in ids).decode(errors="replace"), stop)
    out = []
    for token in range(len(pieces)):
        out.append(detokenizer.push(token))
        if detokenizer.stopped:
            return out
    return [*out, detokenizer.flush()]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")), st.sets(st.integers(1, 60)))
def test_no_character_is_split_however_the_bytes_are(text, cuts):
    data, cuts = text.encode(), [0, *sorted(cuts), None]
    assert "".join(stream([data[a:b] for a, b in zip(cuts, cuts[1:], strict=False)])) == text  # noqa: RUF007


def test_character_is_sent_as_soon_as_it_is_whole_and_half_of_one_never():
    assert stream([b"a\xe4", b"\xbd", b"\xa0\xf0\x9f"]) == ["a", "", "你", ""]


@given(st.lists(st.text("abc", min_size=1, max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_text_ends_just_before_the_stop_string(pieces, stop):
    assert "".join(stream([piece.encode() for piece in pieces], [stop])) == "".join(pieces).partition(stop)[0]


def test_only_what_could_start_a_stop_string_is_held():
    assert stream([b"one E", b"N", b"ter", b" EN"], ["END"]) == ["one ", "", "ENter", " ", "EN"]


@pytest.fixture(scope="module")
def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.train_from_iterator(["a 你好 é"], trainers.BpeTrainer(special_tokens=["<end>"], show_progress=False))
    return tokenizer


@given(st.lists(st.integers(0, 99)))
def test_token_table_gives_the_same_pieces_as_decoding(byte_level, picks):
    known = decode_vocabulary(byte_level)
    ids = [pick % (len(known) + 1) for pick in picks]  # A head may have more rows than there are tokens.
    with_table, decoding = Detokenizer(byte_level.decode, token_texts=known), Detokenizer(byte_level.decode)
    assert known and list(map(with_table.push, ids)) == list(map(decoding.push, ids))


def test_token_bytes_of_partial_characters_join_to_the_text(byte_level):
    pieces = [byte_level.token_to_id(piece) for piece in byte_level.pre_tokenizer.pre_tokenize_str("你好")[0][0]]
    assert [token_bytes(byte_level, piece) for piece in pieces] == [bytes([byte]) for byte in " 你好".encode()]


@pytest.mark.parametrize("ids", [[0, 1, 2, 3, 4, 1], [0, 5, 5, 1]])
def test_sentencepiece_spaces_and_byte_fallback_survive(ids):
    vocabulary = {"▁Hi": 0, "▁there": 1, "<0xE4>": 2, "<0xBD>": 3, "<0xA0>": 4, "▁": 5}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    detokenizer = Detokenizer(tokenizer.decode, token_texts=decode_vocabulary(tokenizer))
    assert "".join(map(detokenizer.push, ids)) == tokenizer.decode(ids)
