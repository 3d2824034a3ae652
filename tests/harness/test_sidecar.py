"""A sidecar gives up on a hang, and names an option only if the user has one."""

import time

import pytest

from kernelgate.isolation.pipes import Died
from kernelgate.isolation.sidecar import Sidecar


@pytest.mark.parametrize(("option", "advice"), [("", ""), ("--hang-timeout", " (see --hang-timeout)")])
def test_a_hang_names_the_option_that_sets_its_timeout(option, advice):
    with pytest.raises(Died) as raised:
        Sidecar(0.2, option=option).call(time.sleep, 60)
    assert str(raised.value) == f"hang: no result after 0.2 s{advice}"
