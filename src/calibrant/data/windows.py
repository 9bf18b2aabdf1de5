"""Makes a decoder's rows of tokens, so that each begins as a text did in its training."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice, pairwise

from calibrant.data.sample import Sample
from calibrant.data.tokenizer import CHARACTERS_AT_ONCE, Tokenizer
from calibrant.errors import warn


@dataclass(frozen=True)
class TokenRow:
    sample: Sample
    ids: list[int]
    types: Sequence[int] = ()  # all zero, except in a pair


class Windows:
    """Plain texts are joined and cut into windows. A chat is a row by itself, where the model allows that."""

    def __init__(self, tokenizer: Tokenizer, length: int, origin: str, packs_chats: bool) -> None:
        """`packs_chats` is for a model whose rows can neither be padded nor differ in length."""
        self._tokenizer = tokenizer
        self._length = length
        self._origin = origin
        self._packs_chats = packs_chats
        opening, self._closing = _special_tokens_around(tokenizer)
        self._opening = opening[: length - 1]
        # The tokens that wait for a window to fill.
        self._text = list(self._opening)
        self._chats: list[int] = []
        self._count = 0
        self._has_warned = False

    def rows(self, samples: Iterable[Sample], is_fixed: bool) -> Iterator[TokenRow]:
        """Full windows only, unless all the text is shorter than one. It is then repeated, if the length `is_fixed`."""
        for sample in samples:
            yield from self._add_chat(sample) if sample.is_chat else self._add_text(sample)
        rest = self._chats or self._text
        if self._count == 0 and len(rest) > max(len(self._opening), 1):
            yield self._window(list(islice(cycle(rest), self._length)) if is_fixed else rest)

    def _add_text(self, sample: Sample) -> Iterator[TokenRow]:
        for text in filter(None, (sample.text, sample.second_text)):
            if sample.is_excerpt:
                self._text += self._tokenizer.bare_ids(text)
            else:
                self._text += self._tokenizer.bare_ids(text + "\n") + self._closing
        while len(self._text) >= self._length:
            yield self._window(self._text[: self._length])
            self._text[: self._length] = self._opening

    def _add_chat(self, sample: Sample) -> Iterator[TokenRow]:
        ids = self._chat_ids(sample)
        if not self._packs_chats:
            text = (sample.text or "")[:CHARACTERS_AT_ONCE]
            yield TokenRow(replace(sample, text=text, label=None, classes=()), ids)
            return
        self._chats += ids
        if len(self._chats) >= self._length:
            yield self._window(self._chats[: self._length])
            self._chats = []  # the last chat is cut short, so that the next window begins with a chat too

    def _chat_ids(self, sample: Sample) -> list[int]:
        """A long chat loses its end. A long system prompt or question gives way too, to leave room for the answer."""
        text = sample.text or ""
        # The template has written the special tokens.
        ids = self._tokenizer.bare_ids(self._tokenizer.start_of(text, self._length + 1))
        if len(ids) <= self._length:
            return ids
        if not self._has_warned:
            warn(f"Chats such as {sample.name} are cut to {self._length} tokens. To use more, give --max-length.")
            self._has_warned = True
        bounds = [0, *sample.turn_starts, len(text)]
        *leading, rest = (self._both_ends(text[start:stop]) for start, stop in pairwise(bounds))
        share = _even_share([*map(len, leading), len(rest)], self._length)
        if all(len(part) <= share for part in leading):
            return ids[: self._length]
        # The middle goes, since the ends hold the template's own tokens.
        end = share // 2
        kept = [part if len(part) <= share else part[: share - end] + part[len(part) - end :] for part in leading]
        return list(islice(chain(*kept, rest), self._length))

    def _both_ends(self, text: str) -> list[int]:
        """The tokens of a text, without the middle if it is far longer than a window."""
        start = self._tokenizer.start_of(text, self._length)
        if len(text) > 2 * len(start):
            text = start + text[-len(start) :]
        return self._tokenizer.bare_ids(text)

    def _window(self, ids: list[int]) -> TokenRow:
        self._count += 1
        return TokenRow(Sample(f"{self._origin}, window {self._count}", text=self._tokenizer.decode(ids)), ids)


def in_pieces(sample: Sample) -> Iterator[Sample]:
    """A very long text as several, cut between words, so that each is tokenized by itself and only if it is used."""
    text = sample.text or ""
    if sample.is_chat or len(text) <= CHARACTERS_AT_ONCE:
        yield sample
        return
    start = 0
    while len(text) - start > CHARACTERS_AT_ONCE:
        end = start + CHARACTERS_AT_ONCE
        space = text.rfind(" ", start + 1, end)
        stop = end if space < 0 else space
        yield replace(sample, text=text[start:stop], second_text=None, is_excerpt=True)
        start = stop
    yield replace(sample, text=text[start:])


def _even_share(lengths: Sequence[int], room: int) -> int:
    """The most that each part may keep, so that together they fit. What a short one leaves goes to the others."""
    for taken, length in enumerate(sorted(lengths)):
        share = room // (len(lengths) - taken)
        if length > share:
            return share
        room -= length
    return max(lengths)


def _special_tokens_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those that go before a text, such as Llama's BOS, and those that go after it."""
    bare = tokenizer.bare_ids("a")
    whole = tokenizer.encode("a").ids
    starts = (index for index in range(len(whole)) if bare and whole[index : index + len(bare)] == bare)
    start = next(starts, len(whole))
    opening = whole[:start]
    if not opening and tokenizer.config.adds_bos:
        opening = tokenizer.bare_ids(tokenizer.config.special_tokens.get("bos_token", ""))
    return opening, whole[start + len(bare) :]
