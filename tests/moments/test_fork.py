"""The Numba kernels in a process that is forked after they have run on several threads."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, torch
from seg_uncertainty.sampling.fingerprint import fingerprint
from seg_uncertainty.moments import numba_kernels
from seg_uncertainty.sampling.masks import DropoutMasks

values = torch.rand(4, 3, 2**14)

def results():
    variance, state = torch.zeros(1, 2**14), [*torch.zeros(2, 3, 2**14), torch.zeros(2**14)]
    numba_kernels.variance(values[:, None], variance)
    numba_kernels.accumulate(values, 0, *state)
    dropped = DropoutMasks.draw((), 0.5, range(4), None).scale_kept(values, 2.0)
    return [each.tolist() for each in (variance, *state, dropped)], fingerprint([("", values)])

torch.set_num_threads(2)
expected = results()
if (child := os.fork()) == 0:
    signal.alarm(200)
    torch.set_num_threads(1)
    os._exit(results() != expected)
sys.exit(os.waitpid(child, 0)[1] != 0 or results() != expected)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_its_parents_results():
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
