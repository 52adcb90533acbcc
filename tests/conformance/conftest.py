import pytest

from tests.conformance import workloads


@pytest.fixture(scope="session", params=workloads.NAMES)
def workload(request, tmp_path_factory, cache):
    return workloads.make(request.param, tmp_path_factory.mktemp(request.param))
