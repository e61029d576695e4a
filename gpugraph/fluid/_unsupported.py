"""The names of Paddle 1.8 that gpugraph leaves out, each with its reason."""

from __future__ import annotations

STATIC = (
    "builds a static graph, and gpugraph runs dygraph code only: inside `with guard():`, "
    "make inputs with to_variable and call the layers on them"
)
LOD = (
    "needs LoD sequences, which dygraph tensors do not have: pad the batch, and mask it with "
    "sequence_mask"
)

#: Rows of (module under `paddle`, names, reason). The reason continues a sentence about the name.
_ROWS = [
    ("dataset", "conll05", "is not built in: read the CoNLL files with a reader of your own"),
    ("dataset", "mq2007", "comes as a RAR archive, which Python cannot open: unpack and read it"),
    ("dataset", "sentiment", "only wraps NLTK: use nltk.corpus.movie_reviews, or dataset.imdb"),
    ("fluid", "DataFeeder", STATIC),
    ("fluid.data_feeder", "DataFeeder", STATIC),
    ("fluid", "data", STATIC),
    ("fluid.layers", "data", STATIC),
    ("fluid.dygraph.nn", "RowConv SequenceConv", LOD),
    ("fluid.layers", "lod_append lod_reset", LOD),
]

REASONS = {f"{module}.{name}": why for module, names, why in _ROWS for name in names.split()}
