"""Models that come as archives: what is unpacked, and what is refused."""

import io
import stat
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpugraph.errors import FormatError, MissingFileError
from gpugraph.formats import archives
from gpugraph.formats.archives import located

KINDS = ["tar", "tar.gz", "tar.bz2", "tar.xz", "zip"]
MEMBERS = {"a": b"first" * 200, "scope/模型 b": bytes(range(256))}


def pack(path, kind, members):
    if kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return path
    with tarfile.open(path, f"w:{kind[4:]}") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def unpacked(path):
    with located(path) as found:
        if found.is_file():
            return None
        files = (p for p in found.rglob("*") if p.is_file())
        return {p.relative_to(found).as_posix(): p.read_bytes() for p in files}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Archives unpack here, and must leave nothing."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.iterdir())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prefix", ["", "./", "outer/", "outer/inner é/"])
def test_archives_are_known_by_content_and_lose_enclosing_folders(tmp_path, kind, prefix):
    members = {prefix + name: data for name, data in MEMBERS.items()}
    assert unpacked(pack(tmp_path / "download", kind, members)) == MEMBERS


def test_what_a_desktop_adds_does_not_hide_the_enclosing_folder(tmp_path):
    members = {"m/a": b"1", ".DS_Store": b"2", "__MACOSX/m/._a": b"3", "Thumbs.db": b"4"}
    assert unpacked(pack(tmp_path / "m.zip", "zip", members)) == {"a": b"1"}


def test_notes_do_not_hide_the_enclosing_folder(tmp_path):
    members = {"m/a": b"1", "README.md": b"2", "LICENSE": b"3", "model.yml": b"4"}
    assert unpacked(pack(tmp_path / "m.zip", "zip", members)) == {"a": b"1"}


def test_an_npz_is_a_weight_file(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.ones(2))
    assert unpacked(tmp_path / "w.npz") is None


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(MissingFileError, match="nowhere"):
        unpacked(tmp_path / "nowhere")


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "C:\\out", "{here}/out"])
def test_names_that_leave_the_folder_are_refused(tmp_path, kind, name):
    path = pack(tmp_path / "m", kind, {name.format(here=tmp_path): b"x"})
    with pytest.raises(FormatError, match="would leave the folder") as caught:
        unpacked(path)
    assert str(caught.value).startswith(str(path))
    assert not list(tmp_path.rglob("*out"))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.FIFOTYPE])
def test_links_and_devices_in_a_tar_are_refused(tmp_path, kind):
    info = tarfile.TarInfo("weights")
    info.type, info.linkname = kind, str(tmp_path)
    with tarfile.open(tmp_path / "m.tar", "w") as archive:
        archive.addfile(info)
    with pytest.raises(FormatError, match="'weights' is a link"):
        unpacked(tmp_path / "m.tar")


def linked(path, *targets):
    """A tar with the file `m/a`, and a hard link to each target."""
    with tarfile.open(path, "w") as archive:
        info = tarfile.TarInfo("m/a")
        info.size = 1 << 20
        archive.addfile(info, io.BytesIO(b"x" * info.size))
        for i, target in enumerate(targets):
            info = tarfile.TarInfo(f"m/{i}")
            info.type, info.linkname = tarfile.LNKTYPE, target
            archive.addfile(info)
    return path


def test_hard_links_are_copies_within_the_limits(tmp_path, monkeypatch):
    path = linked(tmp_path / "m.tar", "m/a", "./m/0")
    assert unpacked(path) == dict.fromkeys(["0", "1", "a"], b"x" * (1 << 20))
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 2 << 20)
    monkeypatch.setattr(archives, "MOST_EXPANSION", 2)
    with pytest.raises(FormatError, match="times its size"):
        unpacked(path)


@pytest.mark.parametrize("target", ["m/1", "m", "../m.tar", "absolute"])
def test_a_hard_link_to_anything_else_is_refused(tmp_path, target):
    path = tmp_path / "m.tar"
    with pytest.raises(FormatError, match=r"link to no file|leave the folder"):
        unpacked(linked(path, target.replace("absolute", str(path))))


def test_links_in_a_zip_are_refused(tmp_path):
    info = zipfile.ZipInfo("weights")
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr(info, str(tmp_path))
    with pytest.raises(FormatError, match="'weights' is a link"):
        unpacked(tmp_path / "m.zip")


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_expansion_is_limited_over_all_members(tmp_path, kind, monkeypatch):
    path = pack(tmp_path / "m", kind, {str(i): bytes(1 << 20) for i in range(4)})
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 4 << 20)
    assert len(unpacked(path)) == 4
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 3 << 20)
    with pytest.raises(FormatError, match="more than 100 times its size"):
        unpacked(path)


def test_the_number_of_members_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MOST_MEMBERS", 3)
    with pytest.raises(FormatError, match="or 3 files"):
        unpacked(pack(tmp_path / "m.tar", "tar", dict.fromkeys("abcd", b"")))


def test_errors_name_the_archive_not_its_copy(tmp_path):
    path = pack(tmp_path / "m.tar", "tar", MEMBERS)
    with pytest.raises(FormatError) as caught, located(path) as found:
        raise FormatError(f"{found / 'a'} is wrong")
    assert str(caught.value) == f"{path / 'a'} is wrong"


@pytest.mark.parametrize("kind", KINDS[1:])
@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(where=st.floats(0, 0.999), flip=st.integers(0, 255))
def test_damage_to_a_compressed_archive_never_changes_the_data(tmp_path, kind, where, flip):
    path = pack(tmp_path / "m", kind, MEMBERS)
    data = bytearray(path.read_bytes())
    at = int(where * len(data))
    data[at] ^= flip
    path.write_bytes(data if flip else data[:at])
    try:
        found = unpacked(path)
    except FormatError:
        return
    assert found in (None, MEMBERS)


@pytest.mark.parametrize("length", [600, 1536, 1536 + 100, 1536 + 1024 + 512 + 100])
def test_a_tar_that_is_cut_short_is_refused(tmp_path, length):
    path = pack(tmp_path / "m.tar", "tar", MEMBERS)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(FormatError, match=r"m\.tar"):
        unpacked(path)
