"""Bytes become the text that was saved, however short or odd it is."""

import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps._core.text import as_text

WESTERN = ["", "é", "€", "£5", "½", "µs", "Größe", "œuf", "“naïve” café", "# coding: latin-1 é€"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_labels_and_long_files_keep_their_text(encoding):
    for text in [*WESTERN, *("lr = 0.1\n" * 1000 + each for each in WESTERN)]:
        assert as_text(text.encode(encoding)) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_any_unicode_text_survives_with_or_without_a_byte_order_mark(text):
    assert as_text(text.encode()) == text
    assert as_text(codecs.BOM_UTF8 + text.encode()) == text
    assert as_text(codecs.BOM_UTF16_LE + text.encode("utf-16-le")) == text
    assert as_text(bytearray(codecs.BOM_UTF16_BE + text.encode("utf-16-be"))) == text


def test_a_comment_in_another_encoding_leaves_the_rest_readable():
    raw = "# 学習率、\nlr = 0.1".encode("shift_jis")
    assert b"\x81" in raw  # Windows-1252 has no such character.
    assert as_text(raw).split("\n")[1] == "lr = 0.1"
