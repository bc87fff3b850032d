"""Sessions that release 0.1.0 recorded."""

import tarfile
from pathlib import Path

import pytest
import torch
from released_scripts import STOPS, script
from scripts import quick_searches  # noqa: F401

import optstate

TOLERANCE = 1e-4  # Another CPU made the first steps. A batch or a draw out of place changes far more.


@pytest.fixture(scope="module")
def released(binary, tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parent / "data" / "sessions-0.1.0.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    with optstate.local(directory) as client:
        for name in ("lower", "longer"):
            client.open("between").fork(name)
        yield client


@pytest.mark.parametrize("session", STOPS)
def test_they_resume_where_they_stopped(released, session):
    expected = script(None, session)
    for _ in range(2):  # The second time from today's record.
        torch.testing.assert_close(script(released, session), expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(("session", "change"), [("lower", {"lr": 0.01}), ("longer", {"length": 20})])
def test_a_change_needs_an_override_and_then_lasts(released, session, change):
    with pytest.raises(optstate.ResumeMismatch, match=r"lr|T_max"):
        script(released, session, **change)
    script(released, session, **change, override=True)
    assert script(released, session, **change, epochs=3)[-1] == pytest.approx(
        script(None, session, **change, epochs=3)[-1]
    )
