"""The part of the compile matrix that CI runs: each kernel of each back end, once a chip."""

import random
from collections import defaultdict

from tests.compile.cases import ARCHS, cases_for


def sample(seed: str) -> set[tuple[str, str]]:
    """Chips and case names. Each chip takes the options that the chips before it left out.

    `seed` breaks ties, so that two versions of Triton compile different cases.
    """
    shuffle = random.Random(seed).shuffle
    chosen = set()
    seen_options = defaultdict(set)
    for arch in ARCHS:
        by_kernel = defaultdict(list)
        for name, launch in cases_for(arch).items():
            options = set(vars(launch.call).items())
            by_kernel[launch.kernel.fn, launch.backend, launch.form].append((name, options))
        for kernel, cases in by_kernel.items():
            shuffle(cases)
            name, options = max(cases, key=lambda case: len(case[1] - seen_options[kernel]))
            seen_options[kernel] |= options
            chosen.add((arch, name))
    return chosen
