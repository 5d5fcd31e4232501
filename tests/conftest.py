import functools
import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.report.chromium import open_browser

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files start first, or one process would finish them while the others wait."""
    longest = ("test_every_command.py", "test_real_model.py")
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Each run collects garbage, and would go through every object of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data, which is not part of the repository."""
    folder = os.environ.get("COUNTERPROBE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("COUNTERPROBE_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a vision-language family's tiny random checkpoint, built on first use."""

    @functools.cache
    def build(family):
        import torch

        from tests.grounding.tiny_models import BUILDERS

        folder = tmp_path_factory.mktemp(family, numbered=False)
        torch.manual_seed(0)
        BUILDERS[family](folder)
        return folder

    return build


@pytest.fixture
def browser_page():
    with open_browser() as browser:
        yield browser.new_page()
