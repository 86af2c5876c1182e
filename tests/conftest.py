"""Settings for every test: seeded properties, verified programs, and a code cache that is not the user's."""

import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("COSPAN_VERIFY", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_code_cache(tmp_path_factory):
    os.environ.setdefault("COSPAN_CACHE", str(tmp_path_factory.mktemp("code-cache")))
