"""Writes which module of Paddle 1.8.5 holds which name: `$PADDLE_PYTHON -m tests.paddle.holders`.

`gpugraph/fluid/_holders.py` describes the table and reads it.
"""

import importlib
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

TABLE = Path(__file__).parents[2] / "gpugraph" / "fluid" / "_holders.json"
PLAIN = (bool, int, float, str, bytes, tuple, type(None))


def short(path):
    """Paddle's modules start with a dot. Its extension is the same as `core` to a program."""
    return re.sub(r"^paddle\b\.?", ".", path).replace(".core_avx", ".core").replace("cv2.", "")


def loaded_modules():
    importlib.import_module("paddle.fluid")
    return {
        path: module
        for path, module in sorted(sys.modules.items())
        if path.partition(".")[0] == "paddle" and ".core_avx" not in path
    }


def origin(value, holders, modules):
    """The module that a value comes from, and its name there."""
    path = (getattr(value, "__module__", None) or "").replace(".core_avx", ".core")
    name = getattr(value, "__name__", None)
    is_named = isinstance(name, str) and (path != "builtins" or isinstance(value, type))
    if is_named and getattr(sys.modules.get(path), name, None) is value:
        return path, name

    def rank(holder):
        return holder[1] in getattr(modules[holder[0]], "__all__", ()), holder[0].count(".")

    return max(holders, key=rank)


def table():
    modules, holders = loaded_modules(), defaultdict(list)
    names = [
        (path, name, value)
        for path, module in modules.items()
        for name, value in sorted(vars(module).items())
        if not name.startswith("__") and type(value).__module__ != "__future__"
    ]
    for path, name, value in names:
        holders[id(value)].append((path, name))
    rows = {short(path): defaultdict(list) for path in modules}
    for path, name, value in names:
        row = rows[short(path)]
        if isinstance(value, ModuleType):
            if ".core_avx." in value.__name__:  # objects of `core`, to us
                source, original = ".fluid.core", name
            else:
                target = short(value.__name__)
                is_child = target == f"{short(path).rstrip('.')}.{name}"
                row["(children)" if is_child else "(modules)"].append(
                    name if is_child or target == name else f"{name}={target}"
                )
                continue
        elif isinstance(value, PLAIN):
            is_constant = re.match("[A-Z]|k[A-Z]", name) and type(value) in (int, str)
            if is_constant and not path.startswith("paddle.dataset"):  # those name its downloads
                row.setdefault("(constants)", {})[name] = value
            continue
        else:
            source, original = origin(value, holders[id(value)], modules)
        if (short(source), original) != (short(path), name):
            row[short(source)].append(name if name == original else f"{name}={original}")
        elif callable(value):
            row["(own)"].append(name)
    return {
        path: {key: " ".join(v) if isinstance(v, list) else v for key, v in sorted(row.items())}
        for path, row in rows.items()
    }


def text():
    compact = {"separators": (",", ":")}
    lines = [f'"{path}":{json.dumps(row, **compact)}' for path, row in table().items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else TABLE).write_text(text())
