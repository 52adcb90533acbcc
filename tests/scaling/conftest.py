import functools
from types import SimpleNamespace

import pytest

from tests import ranks
from tests.scaling.workloads import NAMES, command_for, in_folder


@pytest.fixture(scope="session")
def commands(tmp_path_factory, cache):
    return functools.cache(lambda name: command_for(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory, commands):
    """Returns a workload's `fit` command, and the `folder` and `ends` of an unbroken run on two ranks."""

    @functools.cache
    def unbroken(name):
        folder = tmp_path_factory.mktemp("unbroken")
        ends = ranks.command(*commands(name), *in_folder(folder))
        return SimpleNamespace(name=name, fit=commands(name), folder=folder, ends=ends)

    return unbroken


@pytest.fixture(params=NAMES)
def unbroken(request, two_ranks):
    return two_ranks(request.param)
