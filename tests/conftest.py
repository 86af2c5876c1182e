"""Settings for every test: seeded properties, verified programs, and a code cache that is not the user's."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("COSPAN_VERIFY", "1")
# A shell's background jobs ignore Ctrl-C, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_code_cache(tmp_path_factory):
    os.environ.setdefault("COSPAN_CACHE", str(tmp_path_factory.mktemp("code-cache")))
