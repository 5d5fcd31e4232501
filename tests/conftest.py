import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data, which is not part of the repository."""
    folder = os.environ.get("COUNTERPROBE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("COUNTERPROBE_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()
