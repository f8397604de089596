import pytest
from support.networks import convolutions
from support.tuning import CPU_FAMILIES, keep_few_candidates, saved, sites_in


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return saved(convolutions(16), tmp_path_factory.mktemp("model") / "net.onnx")


@pytest.fixture
def sites(model):
    """Those of the model that have candidates, by their last layer."""
    return {site.layers[-1]: site for site in sites_in(model) if len(site.untried) > 1}


@pytest.fixture
def few_candidates(monkeypatch):
    keep_few_candidates(monkeypatch, CPU_FAMILIES, 2)
