import pytest
import sklearn


@pytest.fixture
def dispatch(ctx):
    """scikit-learn computes in the namespace of its input."""
    with sklearn.config_context(array_api_dispatch=True):
        yield
