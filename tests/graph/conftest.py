import pytest

from gpugraph.graph.tracer import Tracer


@pytest.fixture
def traces(monkeypatch):
    """Gains an item with each trace."""
    made, call = [], Tracer.call
    monkeypatch.setattr(Tracer, "call", lambda *a: (made.append(None), call(*a))[1])
    return made
