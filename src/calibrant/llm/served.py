"""What a runtime shows of a written model besides its logits: its speed, and the tokens that it makes of a text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from calibrant.data import Batch
from calibrant.data.tokenizer import Tokenizer, sentencepiece_in
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.runtime import Execution, Runtime
from calibrant.evaluate.verdict import Finding, Verdict
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.container import Server
from calibrant.llm.prompts import can_generate
from calibrant.llm.texts import tokens_of

_OTHER_TOKENS = 0.01  # the share that may differ, as accents that are composed in another way do
_TRIED_TOKENS = 64
_REMEDY = "Convert the checkpoint with a newer llama.cpp, or give the runtime token ids."


def as_served(comparison: Comparison, model: CheckpointModel, server: Server, windows: Sequence[Batch]) -> Comparison:
    """A file that does not run raises a `ServerError`. The tokens are compared on the text of these windows."""
    server.logits(tokens_of(windows[0])[:, :_TRIED_TOKENS])
    speed = server.speed()
    served = replace(comparison, runtime=Runtime(server.name, Execution.RUN, is_timed=True))
    served = served.with_fact(
        "speed", f"{speed.answer:,.1f} tokens a second in {server.name}, and {speed.prompt:,.0f} for a prompt."
    )
    return _with_tokens(served, model, server, windows) if can_generate(model) else served


def _with_tokens(
    comparison: Comparison, model: CheckpointModel, server: Server, windows: Sequence[Batch]
) -> Comparison:
    tokenizer = Tokenizer(model.files.folder.path)
    text = "\n".join(tokenizer.decode(tokens_of(window)[0].tolist()) for window in windows).strip()
    got = server.tokens(text)
    share = _missing_share(tokenizer.bare_ids(text), got)
    # Where transformers' conversion of a SentencePiece model splits otherwise, the model was trained with the original.
    if share and (original := sentencepiece_in(model.files.folder.path)):
        share = min(share, _missing_share(original.encode(text), got))
    comparison = comparison.with_fact("tokens", f"{server.name} makes {1 - share:.1%} of the checkpoint's tokens.")

    start = tokenizer.encode("a").ids[:1]
    if share > _OTHER_TOKENS:
        cause = f"{server.name} splits {share:.0%} of the text's tokens in another way than the checkpoint"
    elif start != tokenizer.bare_ids("a")[:1] and got[:1] != start:
        cause = f"{server.name} leaves out the token that begins a text"
    else:
        return comparison
    return comparison.with_findings(Finding(Verdict.DIFFERENT, cause, _REMEDY))


def _missing_share(wanted: Sequence[int], got: Sequence[int]) -> float:
    return (Counter(wanted) - Counter(got)).total() / max(len(wanted), 1)
