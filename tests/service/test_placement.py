from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqa_client import InvalidArgument, place_sequence, rank_pods

PODS = ["mqa-0", "mqa-1", "mqa-2"]
IDS = st.text() | st.binary() | st.integers()
NAMES = st.lists(st.text("mqa-01é", min_size=1), min_size=2, max_size=8, unique=True)


# From `printf '%s\0%s' POD ID | sha256sum`. Running schedulers depend on these.
@pytest.mark.parametrize(
    ("sequence_id", "order"),
    [
        ("request-1", [2, 1, 0]),
        (b"request-1", [2, 1, 0]),
        ("séquence", [2, 0, 1]),
        ("42", [1, 2, 0]),
        (42, [1, 2, 0]),
        (np.uint8(42), [1, 2, 0]),
        (b"\xff\0", [0, 1, 2]),
    ],
)
def test_placement_is_as_pinned(sequence_id, order):
    assert rank_pods(sequence_id, PODS) == [PODS[n] for n in order]
    assert place_sequence(sequence_id, PODS) == PODS[order[0]]


@given(IDS, NAMES, st.data())
def test_the_order_of_the_pods_does_not_matter(sequence_id, pods, data):
    shuffled = data.draw(st.permutations(pods))
    assert rank_pods(sequence_id, iter(shuffled)) == rank_pods(sequence_id, pods)


@given(IDS, NAMES)
def test_a_pod_that_comes_or_goes_leaves_the_others_in_order(sequence_id, pods):
    lost, *others = pods
    ranked = rank_pods(sequence_id, pods)
    ranked.remove(lost)
    assert rank_pods(sequence_id, others) == ranked


def test_sequences_spread_evenly_and_so_do_a_lost_pods():
    pods = [f"mqa-{n}" for n in range(5)]
    homes = [place_sequence(n, pods) for n in range(10_000)]
    assert Counter(homes) == pytest.approx(dict.fromkeys(pods, 2000), rel=0.08)
    moved = [place_sequence(n, pods[1:]) for n, home in enumerate(homes) if home == pods[0]]
    assert Counter(moved) == pytest.approx(dict.fromkeys(pods[1:], 500), rel=0.16)


@pytest.mark.parametrize(
    ("sequence_id", "pods", "message"),
    [
        (1, [], "pods is empty"),
        (1, ["a", "b", "a"], "'a' 2 times"),
        (1, "mqa-0", "collection of names"),
        (1, 3, "collection of names"),
        (1, ["a", 0], "pods holds 0"),
        (1, [""], "pods holds ''"),
        (1, ["a\0b"], "printable"),
        (1.0, PODS, "sequence_id is 1.0"),
        (True, PODS, "sequence_id is True"),
        (None, PODS, "sequence_id is None"),
    ],
)
def test_bad_input_is_named(sequence_id, pods, message):
    with pytest.raises(InvalidArgument, match=message):
        place_sequence(sequence_id, pods)
