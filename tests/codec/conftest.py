import pytest

import cli
from tests.codec.parts import FIT


@pytest.fixture(scope="session")
def coded(tmp_path_factory, cache):
    """A finished run of four steps, which tests must not change."""
    folder = tmp_path_factory.mktemp("coded")
    assert cli.main([*map(str, FIT), f"--trainer.default_root_dir={folder}"]) == 0
    return folder
