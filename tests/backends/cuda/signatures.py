"""Replacing a library's functions by ones that check each call against the real signature."""

import inspect
import re

C_TYPES = {"intptr_t": int, "size_t": int, "int": int, "unsigned int": int, "bytes": bytes}


def signature(function):
    """Cython keeps most signatures only as the first line of the docstring, with their C types."""
    line = (function.__doc__ or "").partition("\n")[0]
    found = re.fullmatch(r"[\w.]+\(([\w ,=*.-]*)\)( -> .*)?", line)
    if not found or "*args" in line:
        return inspect.signature(function)
    parameters, kind = [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    for text in filter(None, found[1].split(", ")):
        if text == "*":
            kind = inspect.Parameter.KEYWORD_ONLY
            continue
        declared, _, default = text.partition("=")
        c_type, _, name = declared.rpartition(" ")
        optional = {"default": default} if default else {}
        parameters.append(inspect.Parameter(name, kind, annotation=c_type, **optional))
    return inspect.Signature(parameters)


def bound(function, answer):
    """Checks each call against `function`, and returns `answer(**arguments by CuPy's names)`."""
    declared = signature(function)

    def call(*args, **options):
        arguments = declared.bind(*args, **options).arguments
        for name, value in arguments.items():
            wanted = C_TYPES.get(declared.parameters[name].annotation, object)
            assert isinstance(value, wanted), (function, name, value)
        return answer(**arguments) if callable(answer) else answer

    return call


def instance(real, **members):
    """Has only these members, each of which `real` has too; methods are bound to its signatures."""
    kind = real if isinstance(real, type) else type(real)
    for name, value in members.items():
        if callable(getattr(real, name)):
            members[name] = bound(getattr(kind, name), value)
    return type(kind.__name__, (), members)()


def replace(module, **answers):
    for name, answer in answers.items():
        setattr(module, name, bound(getattr(module, name), answer))
