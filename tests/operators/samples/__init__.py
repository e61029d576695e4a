"""One record per use of an operator. The generic tests and real Paddle both run them.

These modules import neither framework, and keep to the syntax of Python 3.7, as Paddle 1.8 needs.
Each has `SAMPLES`, and may have `UNSAMPLED`: operators that are tested elsewhere, and where.
"""

import importlib
import pkgutil

_MODULES = {
    found.name: importlib.import_module(__name__ + "." + found.name)
    for found in pkgutil.iter_modules(__path__)
    if found.name != "record"
}
FAMILIES = {name: module.SAMPLES for name, module in _MODULES.items()}
UNSAMPLED = {type for module in _MODULES.values() for type in getattr(module, "UNSAMPLED", ())}
