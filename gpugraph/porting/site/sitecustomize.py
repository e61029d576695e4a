"""Python runs this as it starts, under `gpugraph run` and in every child of that process.

It imports gpugraph only once `paddle` is asked for, so children that have no use for it start as
fast as ever. A child may be an older Python, which this file must parse in and leaves alone.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name, path):  # type: (str, str) -> object
    import importlib.util

    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_gpugraph():  # type: () -> None
    """The copy that started the script, whatever the script's path holds."""
    if "gpugraph" not in sys.modules:
        _load("gpugraph", os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py"))


class _FirstImport:
    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "paddle":
            return None
        _import_gpugraph()
        from gpugraph import porting

        porting.resolve_paddle()
        return porting.modules.PaddleFinder().find_spec(name)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if sys.version_info >= (3, 10):  # noqa: UP036
    _legacy = _load("_gpugraph_legacy", os.path.join(os.path.dirname(_HERE), "legacy.py"))
    _legacy.restore()  # type: ignore[attr-defined]
    sys.meta_path.insert(0, _FirstImport())

    # The installation may have a sitecustomize of its own, which this one would hide.
    _ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        sys.modules[__name__] = _ours
        if error.name != __name__:
            raise

    if "GPUGRAPH_JOIN" in os.environ:
        _supervisor = int(os.environ.pop("GPUGRAPH_JOIN"))
        _import_gpugraph()
        from gpugraph.porting import supervising

        supervising.join(_supervisor)
