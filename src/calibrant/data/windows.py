"""Makes a decoder's rows of tokens, so that each begins as a text did in its training."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from calibrant.data.sample import Sample
from calibrant.data.tokenizer import Tokenizer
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
            self._text += self._tokenizer.bare_ids(text + "\n") + self._closing
        while len(self._text) >= self._length:
            yield self._window(self._text[: self._length])
            self._text[: self._length] = self._opening

    def _add_chat(self, sample: Sample) -> Iterator[TokenRow]:
        ids = self._tokenizer.bare_ids(sample.text or "")  # the template has written the special tokens
        if len(ids) > self._length and not self._has_warned:
            warn(
                f"Chats are cut to their first {self._length} tokens; {sample.name} has {len(ids)}. "
                "To use more of them, give --max-length."
            )
            self._has_warned = True
        if not self._packs_chats:
            yield TokenRow(replace(sample, label=None, classes=()), ids[: self._length])
            return
        self._chats += ids
        if len(self._chats) >= self._length:
            yield self._window(self._chats[: self._length])
            self._chats = []  # the last chat is cut short, so that the next window begins with a chat too

    def _window(self, ids: list[int]) -> TokenRow:
        self._count += 1
        return TokenRow(Sample(f"{self._origin}, window {self._count}", text=self._tokenizer.decode(ids)), ids)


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
