import pytest
from cases import Case, cases_of

import gradviz

pytestmark = pytest.mark.filterwarnings("ignore:RandomStream is deprecated", "ignore:Setting default_update")


@pytest.mark.parametrize("path", cases_of("pytensor"))
def test_case(path, tmp_path):
    Case(path, tmp_path).assert_passes()


@pytest.mark.parametrize("path", cases_of("pytensor_ok"))
@pytest.mark.parametrize("options", [{"verify": True}, {"inputs": None}], ids=["verified", "without inputs"])
def test_a_healthy_case_stays_quiet(path, options, tmp_path):
    report = Case(path, tmp_path).check(**options)
    assert report.ok, str(report)
    report.save(tmp_path / "report.json")
    assert str(gradviz.load(tmp_path / "report.json")) == str(report)
