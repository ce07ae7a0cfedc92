import re
from operator import attrgetter

import pytest

from mqa_client.wire import bound as wire
from tests.support import ROOT


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/client.md",
        "docs/kernels.md",
        "docs/latent-service.md",
        "docs/latent.md",
        "docs/latent-writes.md",
        "docs/sequences.md",
        "docs/warmup.md",
        "docs/transport.md",
    ],
)
def test_the_python_on_a_page_runs(page, serve):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    # tests/attach runs those that download a model.
    blocks = [block for block in blocks if "transformers" not in block]
    assert blocks
    with serve() as server:
        exec("\n".join(blocks).replace("localhost:50051", server.address), {})


def test_the_protocol_page_has_the_offsets_of_a_bound_call():
    offsets = re.findall(r"^\| (\d+) \|", (ROOT / "docs/protocol.md").read_text(), re.MULTILINE)
    words = wire.REQUESTED, wire.CLIENT_ASLEEP, wire.DONE, wire.SERVER_ASLEEP
    assert [*map(int, offsets)] == [
        *(4 * word for word in words),
        wire.REQUEST_AT,
        *(wire.REQUEST_HEADER_AT + field for field in (0, 4, 8, 16)),
        *(wire.SCALARS_AT, wire.TENSORS_AT, wire.REPLY_AT, wire.REPLY_HEADER_AT),
        *(4 * wire.NAN_COUNT, wire.RESULTS_AT),
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=attrgetter("name")
)
def test_the_links_on_a_page_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
