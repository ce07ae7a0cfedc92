import re
from xml.etree import ElementTree

from benchmarks import plot

PAGE = """
## Logits

| | Work | Peer | Ratio | Target |
|---|---|---|---|---|
| L1 | 1 × 128K | 13.1 | **1.19** | 1.0 |

| SplitKV | µs |
|---|---|
| 1 | 3184.3 |

## Select

| | Work | Ratio |
|---|---|---|
| L2 | 16 × 32K | 0.86 |
"""


def texts(path):
    return [node.text or "" for node in ElementTree.parse(path).findall(".//{*}text")]


def test_a_section_gives_its_own_rows_that_have_a_ratio():
    assert [*plot.workloads(PAGE, "Logits")] == [("L1", "1 × 128K", 1.19)]
    assert [*plot.workloads(PAGE, "Select")] == [("L2", "16 × 32K", 0.86)]


def test_three_percent_either_way_is_level():
    faster, level, slower = plot.COLOURS.values()
    assert [*map(plot.colour, (0.96, 0.97, 1.03, 1.04))] == [faster, level, level, slower]


def test_the_plot_in_the_docs_shows_todays_tables(tmp_path):
    plot.draw(tmp_path / "speed.svg")
    drawn = texts(tmp_path / "speed.svg")
    assert {"L1", "P1", "D2"} <= {*re.findall(r"\w+", " ".join(drawn))}
    assert sorted(texts(plot.DOCS / "speed.svg")) == sorted(drawn), "run python -m benchmarks.plot"
