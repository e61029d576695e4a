"""The release of Paddle whose behaviour gpugraph has."""

from gpugraph.fluid.framework import _PADDLE_VERSION

full_version = _PADDLE_VERSION
major, minor, patch = full_version.split(".")
rc = "0"
commit = "unknown"


def show() -> None:
    """Print the version and its parts."""
    for name in ("full_version", "major", "minor", "patch", "rc"):
        print(f"{name}: {globals()[name]}")
