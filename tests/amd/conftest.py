import pytest

from tests.compile.chips import CHIPS
from tests.conftest import EMULATED


@pytest.fixture
def chip():
    return CHIPS[EMULATED]
