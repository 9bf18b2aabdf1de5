import pytest

from calibrant import CalibrantError, Percentile, Recipe


def test_names_and_values_are_taken_as_people_write_them(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(
        'Block-Size = 32\nmethod = {name = "Percentile", percentile = 99.9}\n[[rules]]\nop = "Gemm"\nweights = " INT4"'
    )
    assert Recipe.load(path) == Recipe(block_size=32, method=Percentile(99.9)).rule(op="Gemm", weights="int4")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"smothing": False}, "Did you mean 'smoothing'"),
        ({"weights": "int44"}, "Did you mean 'int4'"),
        ({"clipping": "no"}, "clipping: .*boolean, not 'no'"),
        ({"clipping": None}, "clipping: .*boolean"),
        ({"block_size": 1}, "block_size: .*2, not 1"),
        ({"block_size": 32.0}, "block_size: .*integer"),
        ({"method": {"name": "mse", "bins": 3}}, "does not take"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(CalibrantError, match=message):
        Recipe(**settings)
    with pytest.raises(CalibrantError, match=message):
        Recipe().rule("a", **settings)
