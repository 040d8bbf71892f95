import pytest

from tests.calibration.fits import fit
from tests.predictions import synthetic


@pytest.fixture(scope="session")
def calibration():
    """Fitted with a risk of 0.1 on an overconfident network of four classes."""
    return fit(*synthetic(images=40, temperature=2.0)[:2], risk=0.1)
