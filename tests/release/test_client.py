"""Today's server gives a program for 0.1.0 the answers that 0.1.0's server gave."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.release import RELEASED
from tests.support import ROOT, assert_attention

CLIENTS = {"released": RELEASED / "mqa_client-0.1.0-py3-none-any.whl", "today": ROOT / "client"}
TOKEN = "a-token-for-the-released-client"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, serve, tmp_path):
    """Its lanes hold a decode call's tensors, but not a prefill's."""
    (tmp_path / "token").write_text(TOKEN)
    settings = {"token_file": tmp_path / "token", "lane_bytes": 2**17}
    backend = "torch" if request.param == "cpu" else "triton"
    with (
        tempfile.TemporaryDirectory() as folder,  # tmp_path is too long for a socket.
        serve(request.param, backend=backend, lane_dir=folder, **settings) as server,
    ):
        yield server


@pytest.mark.parametrize("flags", ["", "--lane", "--asyncio", "--asyncio --lane"])
@pytest.mark.parametrize("client_name", CLIENTS)
def test_the_answers_are_those_of_the_release(server, client_name, flags, tmp_path):
    program, output = Path(__file__).with_name("program.py"), tmp_path / "answers.npz"
    run = subprocess.run(
        [sys.executable, program, server.address, output, f"--token={TOKEN}", *flags.split()],
        env=os.environ | {"PYTHONPATH": str(CLIENTS[client_name])},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    assert Path(run.stdout.strip()).is_relative_to(CLIENTS[client_name])

    answers, released = dict(np.load(output)), dict(np.load(RELEASED / "answers.npz"))
    assert answers.keys() == released.keys()
    for name, expected in released.items():
        if name.endswith("output"):
            # Both sides were rounded to bfloat16.
            assert_attention(answers[name], expected, tolerance=1e-2)
        elif name.endswith("lse"):
            np.testing.assert_allclose(answers[name], expected, atol=1e-3, err_msg=name)
        else:
            np.testing.assert_array_equal(answers[name], expected, err_msg=name, strict=True)
