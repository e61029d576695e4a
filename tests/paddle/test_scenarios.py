"""Each scenario gives what it gave on Paddle 1.8.5."""

import pytest

from gpugraph.porting import paddle
from tests.paddle import recordings
from tests.paddle.scenarios import TOPICS, run

CASES = [
    pytest.param(topic, scenario, id=f"{topic}: {scenario.__name__}")
    for topic, scenarios in TOPICS.items()
    for scenario in scenarios
]


@pytest.mark.parametrize(("topic", "scenario"), CASES)
def test_scenario(place, topic, scenario):
    recordings.assert_same(run(scenario, paddle), recordings.arrays(topic, scenario.__name__))
