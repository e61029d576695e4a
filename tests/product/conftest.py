import pytest

from gpugraph.errors import DownloadError
from gpugraph.models._weights import download


@pytest.fixture(scope="session")
def from_hub():
    """Gives the path of a model's weights, or skips the test where the hub is out of reach."""

    def path(repository):
        try:
            return download(repository, "model.safetensors")
        except DownloadError as error:
            pytest.skip(str(error))

    return path
