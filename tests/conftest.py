import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module", autouse=True)
def release_compiled_code():
    """Thousands of live executables exhaust the process's memory maps."""
    yield
    jax.clear_caches()


def pytest_addoption(parser):
    parser.addoption("--whole-table", action="store_true", help="run every cell of test_together")
