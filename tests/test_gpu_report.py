import pytest

from benchmarks import gpu_report
from tests.helpers import write

pytestmark = pytest.mark.slow


def test_each_tests_outcome_is_kept():
    sample = write("test_sample.py", "def test_good(): pass\ndef test_bad(): assert 1 == 2\n").absolute()
    report = gpu_report.run_tests([sample], 120)
    outcomes = {name.rpartition("::")[2]: test["outcome"] for name, test in report["outcomes"].items()}
    assert report["finished"] and outcomes == {"test_good": "passed", "test_bad": "failure"}


def test_tests_that_run_out_of_time_are_unfinished():
    sample = write("test_sample.py", "import time\ndef test_long(): time.sleep(2)\ndef test_late(): pass\n").absolute()
    report = gpu_report.run_tests([sample], 41)
    assert not report["finished"] and len(report["outcomes"]) == 1


def test_cases_give_figures_or_are_unfinished():
    name = "schedule-small-once"
    assert [case["case"] for case in gpu_report.run_cases([name], "cpu", 300)["cases"]] == [name]
    assert gpu_report.run_cases([name], "cpu", 0.1)["unfinished"] == [name]
