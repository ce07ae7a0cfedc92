import re

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/client.md", "docs/kernels.md", "docs/warmup.md", "docs/transport.md"],
)
def test_the_python_on_a_page_runs(page, serve):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    with serve() as server:
        exec("\n".join(blocks).replace("localhost:50051", server.address), {})
