"""Bounded reading, and writing that leaves either the old file or the new one."""

import errno
import io
import os
import signal
import subprocess
import sys

import pytest

from gpugraph.errors import ArgumentTypeError, FormatError, MissingFileError
from gpugraph.formats.files import Reader, inside, printable, reading, writing


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "旧 weights"
    path.write_bytes(b"old")
    return path


def write(*paths):
    with writing(*paths) as files:
        for file in files:
            file.write(b"new")


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../x", "a/../../x", "/x", "\\x", "..\\x", "C:x", "a\0b"]
)
def test_names_that_leave_their_folder(tmp_path, name):
    with pytest.raises(FormatError, match="would leave the folder"):
        inside(tmp_path, name)


@pytest.mark.parametrize("name", ["fc_0.w_0", "scope/w", "..w", "权 重"])
def test_names_that_stay(tmp_path, name):
    assert inside(tmp_path, name) == tmp_path / name


def test_printable_escapes_only_what_a_terminal_acts_on():
    assert printable("权重 é [b]\x1b[2J\n\x9b\u202e") == "权重 é [b]\\x1b[2J\\n\\x9b\\u202e"


def test_a_reader_trusts_no_length():
    reader = Reader(io.BytesIO(b"\x01\0\0\0rest"), "w")
    assert reader.unpack("I", "the version") == (1,)
    for read in (reader.take, reader.skip):
        with pytest.raises(
            FormatError, match=r"w: .*truncated.*the data needs \d+ bytes.* 4 remain"
        ):
            read(1 << 62, "the data")
        with pytest.raises(FormatError, match="negative"):
            read(-1, "the data")
    with pytest.raises(FormatError, match="4 trailing bytes"):
        reader.finish()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n <!DOCTYPE HTML><title>404</title>", "HTML"),
        (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "XML"),
    ],
)
def test_placeholders_are_named(old, content, cause):
    old.write_bytes(content)
    with pytest.raises(FormatError, match=f"{old.name} .*{cause}"), reading(old):
        pass


def test_reading_what_is_no_file(tmp_path):
    cases = (tmp_path, FormatError), (tmp_path / "x", MissingFileError), (3, ArgumentTypeError)
    for path, error in cases:
        with pytest.raises(error), reading(path):
            pass


def test_writing_makes_parents_and_keeps_modes_and_links(old, tmp_path):
    old.chmod(0o640)
    (tmp_path / "link").symlink_to(old)
    write(tmp_path / "link")
    write(old, tmp_path / "a" / "b" / "c")
    assert old.read_bytes() == (tmp_path / "a" / "b" / "c").read_bytes() == b"new"
    assert (tmp_path / "link").is_symlink()
    assert old.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_write_that_stops_midway_leaves_the_old_file(old, tmp_path, error):
    def interrupted():
        with writing(old, tmp_path / "second") as (first, _):
            first.write(b"half")
            raise error

    with pytest.raises(error):
        interrupted()
    assert old.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [old]


def test_a_full_disk_at_the_last_file_replaces_none(old, tmp_path, monkeypatch):
    flushed = []

    def fsync(descriptor):
        if flushed:
            raise OSError(errno.ENOSPC, "No space left on device")
        flushed.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"cannot write .*No space left") as caught:
        write(old, tmp_path / "second")
    assert caught.value.errno == errno.ENOSPC
    assert old.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [old]


def test_a_folder_in_the_way_replaces_none(old, tmp_path):
    with pytest.raises(IsADirectoryError):
        write(old, tmp_path)
    assert old.read_bytes() == b"old"


def test_a_killed_writer_leaves_the_old_file(old):
    code = (
        "import os, signal, sys\n"
        "from gpugraph.formats.files import writing\n"
        "with writing(sys.argv[1]) as (file,):\n"
        "    file.write(bytes(1 << 20))\n"
        "    os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    assert subprocess.run([sys.executable, "-c", code, old]).returncode == -signal.SIGKILL
    assert old.read_bytes() == b"old"
