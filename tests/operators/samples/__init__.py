"""One record per use of an operator. The generic tests and real Paddle both run them.

These modules import neither framework, and keep to the syntax of Python 3.7, as Paddle 1.8 needs.
"""

from . import elementwise, layers, losses, reductions, shapes, vision

FAMILIES = {
    module.__name__.rpartition(".")[2]: module.SAMPLES
    for module in (elementwise, layers, losses, reductions, shapes, vision)
}
