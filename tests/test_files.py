import codecs
import errno
import os

import pytest

from calibrant import CalibrantError
from calibrant.support.files import (
    MAX_NESTING,
    atomic_write,
    check_outputs,
    check_version,
    parse_json,
    read_text,
    write_text,
)

TEXT = "naïve 量子化 🙂\r\nsecond line"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    ],
    ids=["utf-8", "utf-8 with a mark", "utf-16-le", "utf-16-be"],
)
def test_text_is_read_as_editors_save_it(content, tmp_path):
    (tmp_path / "text").write_bytes(content)
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize("content", ["naïve".encode("latin-1"), TEXT.encode("utf-16")[:-1], "量".encode()[:-1]])
def test_other_bytes_are_refused_and_never_replaced(content, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(CalibrantError, match="Save it as UTF-8"):
        read_text(tmp_path / "text")


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    (tmp_path / "long").write_text("12345")
    for name, message in [("long", "larger than"), ("missing", "does not exist"), (".", "is not a file")]:
        with pytest.raises(CalibrantError, match=message):
            read_text(tmp_path / name, limit=4)


def test_json_may_be_nested_only_so_deep():
    deepest = '{"a": [' * (MAX_NESTING // 2) + "]}" * (MAX_NESTING // 2)
    assert list(parse_json(deepest, "it")) == ["a"]
    for text in (f"[1, {deepest}]", "[" * 100_000):
        with pytest.raises(CalibrantError, match="nested more than"):
            parse_json(text, "it")


@pytest.mark.parametrize(("found", "message"), [(3, "Upgrade"), (0, "no valid"), ("1", "no valid"), (True, "no valid")])
def test_versions_that_cannot_be_read(found, message):
    with pytest.raises(CalibrantError, match=message):
        check_version(found, 2, "it")


def folder_content(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), CalibrantError, "out: No space left on device. Free some"),
        (OSError(errno.EACCES, "Permission denied"), CalibrantError, "permissions"),
        (KeyboardInterrupt("stopped"), KeyboardInterrupt, "stopped"),
    ],
)
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(failure, raised, message, tmp_path):
    write_text(tmp_path / "out", "earlier")
    with pytest.raises(raised, match=message), atomic_write(tmp_path / "out") as temporary:
        temporary.write_text("half")
        raise failure
    assert folder_content(tmp_path) == {"out": "earlier"}


def test_a_disk_that_turns_out_full_only_when_flushed(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_text(tmp_path / "out", "earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CalibrantError, match="No space left"):
        write_text(tmp_path / "out", "later")
    assert folder_content(tmp_path) == {"out": "earlier"}


def test_long_names_new_folders_and_undecodable_file_names_are_written(tmp_path):
    path = tmp_path / "new" / ("量" * 84)
    write_text(path, b"caf\xe9.png".decode(errors="surrogateescape"))
    assert path.read_text() == "caf\\udce9.png"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CalibrantError, match="device or a pipe"):
        write_text(tmp_path / "pipe", "text")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["link"], "would overwrite the input"),
        (["out", "folder/../out"], "two outputs"),
        (["folder"], "is a folder"),
        (["input/out"], "not a writable folder"),
    ],
)
def test_bad_outputs_are_found_before_the_work(outputs, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "input").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").hardlink_to("input")
    check_outputs(["out", None, "new/out"], ["input", None])
    with pytest.raises(CalibrantError, match=message):
        check_outputs(outputs, ["input"])
