import pytest

from gpugraph.graph.executable import Plan
from gpugraph.graph.tracer import Tracer


@pytest.fixture
def traces(monkeypatch):
    """Gains an item with each trace."""
    made, call = [], Tracer.call
    monkeypatch.setattr(Tracer, "call", lambda *a: (made.append(None), call(*a))[1])
    return made


@pytest.fixture
def replays(monkeypatch):
    """Gains an item with each run of a plan."""
    made, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda *args: (made.append(None), run(*args))[1])
    return made
