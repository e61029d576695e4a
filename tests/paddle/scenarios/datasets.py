"""The data set readers, on small files in the real formats. Nothing is downloaded."""

import contextlib
import gzip
import hashlib
import io
import itertools
import json
import os
import pickle
import re
import struct
import tarfile
import tempfile
import zipfile
import zlib
from unittest import mock

import numpy as np


def _tar(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


@contextlib.contextmanager
def _cache(paddle, name, files):
    """A cache that holds `files`, as {constant of the checksum: (file name, content)}."""
    module, before = getattr(paddle.dataset, name), os.getcwd()
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.object(paddle.dataset.common, "DATA_HOME", home))
        stack.enter_context(mock.patch("socket.getaddrinfo", side_effect=AssertionError("network")))
        stack.callback(os.chdir, before)
        os.chdir(home)
        os.mkdir(name)
        for constant, (file_name, content) in files.items():
            with open(os.path.join(name, file_name), "wb") as file:
                file.write(content)
            checksum = hashlib.md5(content).hexdigest()
            stack.enter_context(mock.patch.object(module, constant, checksum))
        yield module


def _exact(samples):
    """Types, shapes and a digest of the values, which keeps the recording small."""
    return [
        repr(
            [
                (x.shape, x.dtype.name, zlib.crc32(x.tobytes())) if isinstance(x, np.ndarray) else x
                for x in sample
            ]
        )
        for sample in samples
    ]


def _pixels(*shape):
    return np.random.RandomState(shape[0]).randint(0, 256, shape).astype("uint8")


def _png(pixels):
    from PIL import Image

    data = io.BytesIO()
    Image.fromarray(pixels).save(data, "PNG")
    return data.getvalue()


def _idx(array):
    header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
    return gzip.compress(header + array.tobytes())


def mnist(paddle):
    files = {}
    for part, stem, count in (("TRAIN", "train", 200), ("TEST", "t10k", 100)):
        files[part + "_IMAGE_MD5"] = stem + "-images-idx3-ubyte.gz", _idx(_pixels(count, 28, 28))
        files[part + "_LABEL_MD5"] = stem + "-labels-idx1-ubyte.gz", _idx(_pixels(count) % 10)
    with _cache(paddle, "mnist", files) as module:
        module.fetch()
        return {"train": _exact(module.train()())[::11], "test": _exact(module.test()())[::11]}


def _python2_batch(count, key):
    """A batch as Python 2 pickled it, with `str` for the keys and for the pixels."""

    def text(data):
        return b"T" + struct.pack("<i", len(data)) + data

    labels = b"".join(b"K" + bytes([i * 3]) for i in range(count))
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        + b"\x87R(K\x01K%cM\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R" % count
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
        + b"%btb%b](%beu." % (text(_pixels(count, 3072).tobytes()), text(key), labels)
    )


def cifar(paddle):
    ten = {"data_batch_4": 2, "test_batch": 1, "data_batch_1": 3}
    hundred = {"train": 4, "test": 2}
    files = {
        f"CIFAR{n}_MD5": (
            f"cifar-{n}-python.tar.gz",
            _tar({"cifar/" + name: _python2_batch(count, key) for name, count in counts.items()}),
        )
        for n, counts, key in ((10, ten, b"labels"), (100, hundred, b"fine_labels"))
    }
    with _cache(paddle, "cifar", files) as module:
        found = {name: _exact(getattr(module, name)()()) for name in module.__all__}
        return {**found, "cycle": _exact(itertools.islice(module.train10(cycle=True)(), 7))}


def uci_housing(paddle):
    text = "\n".join("  ".join(map(str, row)) for row in _pixels(11, 14) / 8)
    with _cache(paddle, "uci_housing", {"MD5": ("housing.data", text.encode())}) as module:
        found = {"first": module.predict_reader()[0], "names": module.feature_names}
        for part in ("train", "test"):
            found[part], found[part + " prices"] = zip(*getattr(module, part)()())
        return found


def _mat(**vectors):
    def element(kind, data):
        if len(data) <= 4:
            return struct.pack("<HH4s", kind, len(data), data)
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    data = b"MATLAB 5.0 MAT-file".ljust(124) + b"\x00\x01IM"
    for name, values in vectors.items():
        head = element(6, struct.pack("<II", 6, 0)) + element(5, struct.pack("<ii", 1, len(values)))
        body = element(1, name.encode()) + element(4, np.array(values, "<u2").tobytes())
        packed = zlib.compress(element(14, head + body))
        data += struct.pack("<II", 15, len(packed)) + packed
    return data


def flowers(paddle):
    # A short side of 256 needs no resampling, whose last bit depends on the library.
    images = {f"jpg/image_{i:05d}.jpg": _png(_pixels(256 + i, 256, 3)) for i in (3, 1, 5, 2, 4)}
    files = {
        "DATA_MD5": ("102flowers.tgz", _tar(images)),
        "LABEL_MD5": ("imagelabels.mat", _mat(labels=[7, 1, 102, 4, 9])),
        "SETID_MD5": ("setid.mat", _mat(trnid=[2], valid=[4], tstid=[1, 3, 5])),
    }
    with _cache(paddle, "flowers", files) as module:
        np.random.seed(0)
        labels = module.test(lambda sample: sample[1], 2, False, cycle=True)
        return {
            "train": _exact(module.train(use_xmap=False)()),
            "test": _exact(module.test()()),
            "valid": _exact(module.valid(buffered_size=1)()),
            "cycle": list(itertools.islice(labels(), 3)),
        }


def image(paddle):
    pixels = _pixels(8, 11, 3)
    with _cache(paddle, "image", {}) as module:
        for name, content in (
            ("a.png", _png(pixels)),
            ("a.tgz", _tar(dict.fromkeys("abcd", b"x"))),
        ):
            with open(name, "wb") as file:
                file.write(content)
        np.random.seed(0)
        with open(
            module.batch_images_from_tar("a.tgz", "set", {"a": 1, "c": 2, "d": 3}, 2)
        ) as file:
            paths = sorted(file.read().split())
        with open(paths[0], "rb") as file:
            group = repr(pickle.load(file))
        return {
            "groups": [os.path.relpath(path) for path in paths] + [group],
            "loaded": module.load_image("a.png"),
            "grey": module.load_image_bytes(_png(pixels[..., 0]), is_color=False),
            "larger": module.resize_short(pixels.astype("float32"), 13),
            "smaller": module.resize_short(pixels[..., 0].T.astype("float32"), 5),
            "chw": module.to_chw(module.left_right_flip(module.center_crop(pixels, 3))),
            "random": module.random_crop(pixels[..., 0], 4, is_color=False),
            "train": [module.simple_transform(pixels, 8, 3, True, mean=[1, 2, 3]) for _ in "abcd"],
            "file": module.load_and_transform("a.png", 8, 4, False, mean=np.ones((3, 4, 4))),
        }


def voc2012(paddle):
    lists = {"trainval": b"a\nb\n", "train": b"b\n", "val": b"a"}
    files = {f"ImageSets/Segmentation/{part}.txt": text for part, text in lists.items()}
    for stem, height in (("a", 4), ("b", 6)):
        for name in (stem, repr(stem.encode())):  # Paddle looks for the second on Python 3
            files[f"JPEGImages/{name}.jpg"] = _png(_pixels(height, 5, 3))
            files[f"SegmentationClass/{name}.png"] = _png(_pixels(height, 5) % 21)
    archive = _tar({"VOCdevkit/VOC2012/" + name: data for name, data in files.items()})
    with _cache(paddle, "voc2012", {"VOC_MD5": ("VOCtrainval_11-May-2012.tar", archive)}) as module:
        return {part: _exact(getattr(module, part)()()) for part in ("train", "test", "val")}


def imdb(paddle):
    reviews = {
        "aclImdb/train/neg/0.txt": b"Bad, BAD film.<br />" + b" dull" * 151,
        "aclImdb/train/pos/0.txt": b"A good film; it's good!\n",
        "aclImdb/train/unsup/0.txt": b"other other",
        "aclImdb/test/pos/1.txt": b"good new",
    }
    with _cache(paddle, "imdb", {"MD5": ("imdb%2FaclImdb_v1.tar.gz", _tar(reviews))}) as module:
        words = module.build_dict(re.compile(".*/(pos|neg)/"), 1)
        return {
            "words": repr([words, module.word_dict()]),
            "samples": _exact([*module.train(words)(), *module.test(words)()]),
        }


def imikolov(paddle):
    texts = {"train": b" a b <unk> a \n\n b c a a a <unk>\n", "valid": b" d a \n b\n"}
    archive = _tar({f"./simple-examples/data/ptb.{part}.txt": t for part, t in texts.items()})
    with _cache(paddle, "imikolov", {"MD5": ("imikolov%2Fsimple-examples.tgz", archive)}) as module:
        words = module.build_dict(min_word_freq=1)
        return {
            "words": repr(words),
            "grams": list(module.train(words, 3)()),
            "short": _exact(module.train(words, 5, module.DataType.SEQ)()),
            "all": _exact(module.test(words, -1, data_type=module.DataType.SEQ)()),
        }


_PAIRS = "two dogs run\tzwei Hunde\nno tab\na dogs a b\tgrüne Hunde zwei Hunde\n".encode()


def wmt16(paddle):
    archive = _tar({"wmt16/train": _PAIRS, "wmt16/test": b"a x\tzwei", "wmt16/val": b"dogs\ty\n"})
    with _cache(paddle, "wmt16", {"DATA_MD5": ("wmt16.tar.gz", archive)}) as module:
        # Paddle's `fetch` fails on a misspelt name before it makes this call.
        if paddle.__name__ == "paddle":
            paddle.dataset.common.download(
                module.DATA_URL, "wmt16", module.DATA_MD5, "wmt16.tar.gz"
            )
        else:
            module.fetch()
        samples = [*module.train(6, 5)(), *module.test(6, 5)(), *module.validation(9, 7, "de")()]
        words = [module.get_dict("en", 6), module.get_dict("de", 5, reverse=True)]
        return {"samples": _exact(samples), "words": repr(words)}


def wmt14(paddle):
    files = {
        "wmt14/src.dict": b"<s>\n<e>\n<unk>\ndogs\na\ntwo\n",
        "wmt14/trg.dict": b"<s>\n<e>\n<unk>\nHunde\n",
        "wmt14/train/train": _PAIRS + b"a " * 79 + b"\tlong\n",
        "wmt14/test/test": b"a\tHunde\n",
        "wmt14/gen/gen": b"two\tx\n",
    }
    with _cache(paddle, "wmt14", {"MD5_TRAIN": ("wmt14.tgz", _tar(files))}) as module:
        samples = [*module.train(5)(), *module.test(4)(), *module.gen(9)()]
        words = [module.get_dict(4), module.get_dict(5, reverse=False)]
        return {"samples": _exact(samples), "words": repr(words)}


def movielens(paddle):
    data = io.BytesIO()
    ratings = "".join(f"{1 + i % 2}::{3 + i % 3 // 2}::{1 + i % 5}::9\n" for i in range(18))
    with zipfile.ZipFile(data, "w") as archive:
        movies = b"3::Toy (A) Story (1995)::Comedy|Drama\n4::Mis\xe9rables (1998)::Drama\n"
        archive.writestr("ml-1m/movies.dat", movies)
        archive.writestr("ml-1m/users.dat", "1::F::1::10::48067\n2::M::56::16::70072\n")
        archive.writestr("ml-1m/ratings.dat", ratings)
    with _cache(paddle, "movielens", {"MD5": ("movielens%2Fml-1m.zip", data.getvalue())}) as module:
        # Paddle numbers words in the order of a set, so they are compared by name.
        kinds = {n: name for name, n in module.movie_categories().items()}
        words = {n: name for name, n in module.get_movie_title_dict().items()}
        found = {
            name: _exact(
                [*s[:5], [kinds[n] for n in s[5]], [words[n] for n in s[6]], s[7]] for s in reader()
            )
            for name, reader in (("train", module.train()), ("test", module.test(test_ratio=0.5)))
        }
        found["largest"] = [module.max_job_id(), module.max_movie_id(), module.max_user_id()]
        found["title"] = module.movie_info()[3].title
        return {**found, "age": module.age_table[module.user_info()[2].age]}


def common(paddle):
    with _cache(paddle, "common", {}) as module:
        module.split(lambda: range(8), 2, "common/%02d.json", dumper=json.dump)
        checksum = module.md5file("common/00.json")
        path = module.download("unused/x", "common", checksum, save_name="00.json")
        return {
            "files": sorted(os.listdir("common")),
            "share": list(module.cluster_files_reader("common/*.json", 2, 0, json.load)()),
            "cached": [checksum, os.path.relpath(path, module.DATA_HOME)],
        }
