import pytest

from gpugraph import fluid
from gpugraph.core.modes import switched
from tests.paddle.scenarios._static import Session


@pytest.fixture
def session(place):
    """Outside any guard, with fresh programs, names and scope, and an executor on each place."""
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with (
        switched(place=None),
        programs,
        fluid.unique_name.guard(),
        fluid.scope_guard(fluid.Scope()),
    ):
        yield Session(fluid, place)
