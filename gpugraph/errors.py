"""The errors and warnings that gpugraph raises on purpose."""


class Error(Exception):
    """Base class of every error that gpugraph raises for bad input or a missing resource."""

    #: The message without what `about` last put before it. Empty if nothing was.
    reason = ""

    def about(self, subject: object) -> "Error":
        """Start the message with the operator, parameter or file that it concerns, once."""
        self.reason = str(self).removeprefix(f"{subject}: ")
        self.args = (f"{subject}: {self.reason}",)
        return self


class ShapeError(Error, ValueError):
    """A tensor's shape does not fit the operator or program."""


class DTypeError(Error, TypeError, ValueError):
    """A tensor's element type does not fit the operator or program."""


class PlaceError(Error, ValueError):
    """A tensor is not on the place where it is needed."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the function cannot use."""


class ArgumentTypeError(Error, TypeError):
    """An argument is the wrong kind of object."""


class OutOfRangeError(Error, IndexError, ValueError):
    """An index or a label lies outside its axis, or a value outside the range of float16."""


# Paddle asserts in the next two cases, and scripts may catch that.
class ZeroCopyError(Error, ValueError, AssertionError):
    """Memory that was asked to be shared cannot be."""


class ModeError(Error, RuntimeError, AssertionError):
    """A call needs a mode that is not on, such as dygraph mode."""


class GradientError(Error, RuntimeError):
    """A gradient cannot be computed from what was recorded."""


class NaNError(Error, FloatingPointError):
    """An operator or its gradient gave NaN while FLAGS_check_nan_inf was on."""


class JobError(Error, RuntimeError):
    """The processes of a data-parallel job cannot be joined, or do not do the same."""


class DeviceError(Error, RuntimeError):
    """The GPU, its driver, CuPy or a compiler is missing or failed."""


class WeightsError(Error, ValueError, RuntimeError):
    """Weights cannot be found, read or fitted to a model."""


class FormatError(Error, ValueError):
    """A file is damaged, unsafe, or not of the kind that was asked for."""


class MissingFileError(Error, FileNotFoundError, ValueError):
    """A file or folder does not exist."""


class UnsupportedError(Error, NotImplementedError):
    """A name or an argument of Paddle is one that gpugraph leaves out."""


class UnsupportedOperatorError(UnsupportedError):
    """A program uses operators that gpugraph, or the format being written, lacks."""

    def __init__(self, message: str, missing: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        #: The parts of a v2 model that cannot run, such as "layer lstmemory".
        self.missing = missing


class DownloadError(WeightsError):
    """Weights cannot be fetched from the model hub."""


class WorkerError(Error, RuntimeError, ValueError):
    """A process that reads data failed or died."""


class DatasetError(Error, RuntimeError):
    """A data set's file is not in the cache, and cannot be downloaded."""


class EOFException(Exception):
    """A static graph's reader has no more batches. Programs catch it to end an epoch."""


class TraceWarning(UserWarning):
    """A traced program may not repeat what the Python code does on other inputs."""


class PerformanceWarning(UserWarning):
    """Results are right, but come from a slower path than they could."""
