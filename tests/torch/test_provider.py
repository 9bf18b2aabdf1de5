import pytest
import torch

from calibrant import CalibrantError
from calibrant.torch import CalibrationDataProvider


def test_the_provider_yields_keys_in_order_and_fetches_no_extra_batch():
    fetched = []

    class Loader:
        def __iter__(self):
            for index in range(9):
                fetched.append(index)
                yield {
                    "observation": {"a": torch.tensor([index]), "b": torch.tensor([-index]), "c": "text"},
                    "action": 0,
                }

    provider = CalibrationDataProvider(Loader(), ["b", "a"], num_calibration_steps=2)
    assert list(provider) == list(provider) == [(0, 0), (-1, 1)]
    assert (fetched, provider.device) == ([0, 1, 0, 1], torch.device("cpu"))
    assert next(iter(CalibrationDataProvider(Loader(), ["a"], device="meta")))[0].is_meta


@pytest.mark.parametrize(
    ("loader", "keys", "steps", "message"),
    [
        ([{"observation": {"image": 1}}], ["imag"], 1, "no key 'imag'.*Did you mean 'image'"),
        ([{"image": 1}], ["image"], 1, "no key 'observation'"),
        ([], ["image"], 1, "empty"),
        ([], ["image"], 0, "at least 1"),
    ],
)
def test_the_provider_explains_mistakes(loader, keys, steps, message):
    with pytest.raises(CalibrantError, match=message):
        list(CalibrationDataProvider(loader, keys, steps))
