import pytest

from calibrant import CalibrantError
from calibrant.errors import choose, import_extra, printable, some_names


def test_a_choice_ignores_case_and_an_error_offers_the_closest():
    assert choose("colour", " RED ", ["red", "green"]) == "red"
    with pytest.raises(CalibrantError, match=r"Unknown colour 'gren'\. Did you mean 'green'\? Choose from: red, green"):
        choose("colour", "gren", ["red", "green"])
    with pytest.raises(CalibrantError, match=r"Unknown colour 7\. Choose from"):
        choose("colour", 7, ["red", "green"])


def test_control_characters_are_spelt_out_and_letters_kept():
    assert printable("量é\x1b[2J\n\u202e") == "量é\\x1b[2J\\n\\u202e"


def test_a_missing_library_names_its_extra():
    with pytest.raises(CalibrantError, match=r"calibrant_has_no_such_module.*'text' extra"):
        import_extra("calibrant_has_no_such_module", "text")


def test_long_lists_of_names_are_cut():
    assert some_names(["a", "b"], most=2) == "'a', 'b'"
    assert some_names(["a", "b", "c"], most=2) == "'a', 'b' and 1 more"
