import pytest

from tests import interface


@pytest.fixture(scope="module")
def present():
    return interface.flat(interface.present())


def test_no_public_name_has_disappeared(present):
    assert not interface.broken(interface.listed(), present)


def test_every_public_name_is_listed(present):
    assert interface.listed() == present, "if the new names are meant to last, run `python -m tests.interface`"


def test_a_lost_name_argument_or_position_is_noticed():
    promised = {"a.f": ["x", "y", "*", "z"], "lightning go": ["--far", "--fast"]}
    assert not interface.broken(promised, {"a.f": ["x", "y", "z", "new"], "lightning go": ["--fast", "--far"]})
    assert interface.broken(promised, {"a.f": ["x", "y"]}) == ["lightning go", "a.f: z"]
    assert "order" in interface.broken(promised, promised | {"a.f": ["x", "*", "y", "z"]})[0]
