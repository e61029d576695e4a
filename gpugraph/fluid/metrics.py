"""`paddle.fluid.metrics`: scores that add up over batches, from NumPy arrays."""

from __future__ import annotations

import copy
import warnings
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.fluid import _namespace
from gpugraph.fluid._detection_map import DetectionMAP
from gpugraph.ops import checks

__all__ = [
    "Accuracy",
    "Auc",
    "ChunkEvaluator",
    "CompositeMetric",
    "DetectionMAP",
    "EditDistance",
    "MetricBase",
    "Precision",
    "Recall",
]
__getattr__ = _namespace.explain_missing(__name__)


def _array(name: str, value: Any) -> NDArray[Any]:
    if not isinstance(value, np.ndarray | np.generic):
        raise ArgumentError(
            f"{name} is a {type(value).__name__}, expected a NumPy array; a Tensor has .numpy()"
        )
    return np.asarray(value)


def _amount(name: str, value: Any, single: bool = False) -> Any:
    """A number or an array, which if `single` has one element."""
    if not isinstance(value, Real) and _array(name, value).size != 1 and single:
        raise ShapeError(f"{name} has shape {list(value.shape)}, expected one number")
    return value


def _column(name: str, values: Any, count: int | None = None) -> NDArray[Any]:
    array = np.atleast_1d(_array(name, values))
    count = len(array) if count is None else count
    if array.size != count:
        raise ShapeError(f"{name} has shape {list(array.shape)}, expected {count} values")
    return array.ravel()


def _decisions(preds: Any, labels: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Which samples are predicted to be positive, and which are. Further rows are ignored."""
    truth = _column("labels", labels)
    preds = np.atleast_1d(_array("preds", preds))[: len(truth)]
    return np.rint(_column("preds", preds, len(truth))) == 1, truth == 1


def _check_curve(curve: str) -> None:
    checks.one_of("curve", curve, "ROC", "PR")
    if curve == "PR":
        warnings.warn("curve has no effect in Paddle 1.8: the area is the ROC's", stacklevel=3)


class MetricBase:
    """Subclass it with `update` and `eval`. Its public attributes are its state."""

    def __init__(self, name: str | None) -> None:
        self._name = type(self).__name__ if name is None else str(name)

    def __str__(self) -> str:
        return self._name

    def _states(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def reset(self) -> None:
        """Set the numbers and arrays of the state to zero, and the rest of it to None."""
        for name, value in self._states().items():
            zero: Any = None
            if isinstance(value, int | float):
                zero = 0 if isinstance(value, int) else 0.0
            elif isinstance(value, np.ndarray | np.generic):
                zero = np.zeros_like(value)
            setattr(self, name, zero)

    def get_config(self) -> dict[str, Any]:
        """The name, and a copy of the state."""
        return {"name": self._name, "states": copy.deepcopy(self._states())}

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Count a batch."""
        raise NotImplementedError(f"{type(self).__name__} has no update method")

    def eval(self) -> Any:
        """The score of the batches so far."""
        raise NotImplementedError(f"{type(self).__name__} has no eval method")


class CompositeMetric(MetricBase):
    """Several metrics of the same predictions and labels."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._metrics: list[MetricBase] = []

    def add_metric(self, metric: MetricBase) -> None:
        """Update and evaluate `metric` too."""
        if not isinstance(metric, MetricBase):
            raise ArgumentError(f"metric is a {type(metric).__name__}, expected a MetricBase")
        self._metrics.append(metric)

    def reset(self) -> None:
        super().reset()
        for metric in self._metrics:
            metric.reset()

    def update(self, preds: Any, labels: Any) -> None:
        for metric in self._metrics:
            metric.update(preds, labels)

    def eval(self) -> list[Any]:
        return [metric.eval() for metric in self._metrics]


class Precision(MetricBase):
    """Of the predictions that round to 1, the share whose label is 1."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.tp = self.fp = 0

    def update(self, preds: Any, labels: Any) -> None:
        said, true = _decisions(preds, labels)
        self.tp += int(np.sum(said & true))
        self.fp += int(np.sum(said & ~true))

    def eval(self) -> float:
        return self.tp / max(self.tp + self.fp, 1)


class Recall(MetricBase):
    """Of the labels that are 1, the share whose prediction rounds to 1."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.tp = self.fn = 0

    def update(self, preds: Any, labels: Any) -> None:
        said, true = _decisions(preds, labels)
        self.tp += int(np.sum(said & true))
        self.fn += int(np.sum(~said & true))

    def eval(self) -> float:
        return self.tp / max(self.tp + self.fn, 1)


class Accuracy(MetricBase):
    """The mean of the batches' accuracies, weighted by their sizes."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.value = self.weight = 0.0

    def update(self, value: Any, weight: Any) -> None:
        if _amount("weight", weight, single=True) < 0:
            raise ArgumentError(f"weight is {weight}, expected at least 0")
        self.value = self.value + _amount("value", value) * weight
        self.weight = self.weight + weight

    def eval(self) -> Any:
        if self.weight == 0:
            raise ArgumentError("Accuracy has no data; call update first")
        return self.value / self.weight


class ChunkEvaluator(MetricBase):
    """Precision, recall and F1, from the counts of `layers.chunk_eval`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.num_infer_chunks = self.num_label_chunks = self.num_correct_chunks = 0

    def update(self, num_infer_chunks: Any, num_label_chunks: Any, num_correct_chunks: Any) -> None:
        self.num_infer_chunks, self.num_label_chunks, self.num_correct_chunks = (
            self.num_infer_chunks + _amount("num_infer_chunks", num_infer_chunks, single=True),
            self.num_label_chunks + _amount("num_label_chunks", num_label_chunks, single=True),
            self.num_correct_chunks + _amount("num_correct_chunks", num_correct_chunks, True),
        )

    def eval(self) -> tuple[Any, Any, Any]:
        correct = self.num_correct_chunks
        precision = correct / self.num_infer_chunks if self.num_infer_chunks else 0
        recall = correct / self.num_label_chunks if self.num_label_chunks else 0
        return precision, recall, 2 * precision * recall / (precision + recall) if correct else 0


class EditDistance(MetricBase):
    """The mean of `layers.edit_distance`, and the share of sequences with an error."""

    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        self.total_distance = 0.0
        self.seq_num = self.instance_error = 0

    def update(self, distances: Any, seq_num: Any) -> None:
        exact = int(np.sum(_array("distances", distances) == 0))
        self.seq_num = self.seq_num + _amount("seq_num", seq_num, single=True)
        self.instance_error = self.instance_error + seq_num - exact
        self.total_distance += float(np.sum(distances))

    def eval(self) -> tuple[Any, Any]:
        if self.seq_num == 0:
            raise ArgumentError("EditDistance has no data; call update first")
        return self.total_distance / self.seq_num, self.instance_error / self.seq_num


class Auc(MetricBase):
    """The area under the ROC curve, from a histogram of the probabilities in column 1."""

    def __init__(self, name: str | None, curve: str = "ROC", num_thresholds: int = 4095) -> None:
        super().__init__(name)
        _check_curve(curve)
        self._curve = curve
        self._num_thresholds = num_thresholds
        self._stat_pos, self._stat_neg = np.zeros((2, num_thresholds + 1))

    def reset(self) -> None:
        super().reset()
        self._stat_pos, self._stat_neg = np.zeros((2, self._num_thresholds + 1))

    def update(self, preds: Any, labels: Any) -> None:
        true = _column("labels", labels) != 0
        if _array("preds", preds).ndim != 2 or len(preds) < len(true) or preds.shape[1] < 2:
            raise ShapeError(f"preds has shape {list(preds.shape)}, expected [{len(true)}, 2]")
        chances = preds[: len(true), 1].astype("float64")  # as in Paddle, more rows are ignored
        if not np.all((chances >= 0) & (chances <= 1)):
            raise ArgumentError("preds must be probabilities, from 0 to 1")
        bins, count = (chances * self._num_thresholds).astype("int64"), self._num_thresholds + 1
        self._stat_pos += np.bincount(bins[true], minlength=count)
        self._stat_neg += np.bincount(bins[~true], minlength=count)

    @staticmethod
    def trapezoid_area(x1: float, x2: float, y1: float, y2: float) -> float:
        """The area under the line between two points."""
        return abs(x1 - x2) * (y1 + y2) / 2

    def eval(self) -> float:
        hits, misses = np.asarray(self._stat_pos), np.asarray(self._stat_neg)
        above = np.cumsum(hits[::-1])[::-1] - hits / 2
        return float(above @ misses / max(hits.sum() * misses.sum(), 1))
