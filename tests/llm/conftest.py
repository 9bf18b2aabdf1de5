import pytest

from calibrant.flow import walk
from calibrant.llm import texts
from tests.llm.families import converting
from tests.torch.conftest import seeded

__all__ = ["seeded"]


@pytest.fixture(scope="session")
def convert():
    with converting() as convert:
        yield convert


@pytest.fixture(scope="module")
def few_tokens():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walk, "_FEWEST_ROWS", 1024)
        patch.setattr(texts, "_FEWEST_TOKENS", 256)
        patch.setattr(texts, "_HELD_OUT_TOKENS", 256)
        yield
