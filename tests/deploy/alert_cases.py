"""For each alert, half an hour of samples at whose end it fires, and others that leave it quiet."""

from itertools import accumulate
from typing import NamedTuple

MINUTES = 30


class Case(NamedTuple):
    alert: str
    fires: bool
    series: dict[str, list[float]]
    """By name and labels, with a sample a minute."""


def gauge(value, *, before=None, since=0):
    return [value if minute >= since else before for minute in range(MINUTES + 1)]


def counter(per_minute, *, since=0, until=MINUTES):
    steps = (per_minute * (since <= minute <= until) for minute in range(MINUTES + 1))
    return list(accumulate(steps))


def calls(status, failed):
    name = 'mqa_requests_total{{operation="Select",status="{}"}}'
    return {name.format("OK"): counter(1000), name.format(status): failed}


def waits(stage, slow):
    name = f'mqa_stage_duration_seconds_bucket{{{{operation="Select",stage="{stage}",le="{{}}"}}}}'
    counts = {"0.05": 1000 - slow, "0.1": 1000, "+Inf": 1000}
    return {name.format(bound): counter(count) for bound, count in counts.items()}


def compiles(count, ready=1):
    return {"mqa_kernel_compiles_total{}": count, "mqa_ready{}": gauge(ready)}


def memory(used):
    return {"mqa_device_memory_bytes{}": used, "mqa_device_memory_limit_bytes{}": gauge(100)}


def failed_at(minute):
    return {"mqa_device_healthy{}": [int(now != minute) for now in range(MINUTES + 1)]}


def graphs(failures):
    """Off since the first scrape: after a failed check, or by the operator's choice."""
    return {
        "mqa_graph_check_failures_total{}": gauge(failures),
        "mqa_graph_replay_enabled{}": gauge(0),
    }


_EXCLUSIONS = 'mqa_backend_exclusions_total{backend="gluon",family="indexer"}'

# The first fires. The rest are near misses.
_SAMPLES = {
    "MqaNoServers": [{"mqa_ready{}": gauge(1)}, {"up{}": gauge(0)}],
    "MqaServerDown": [{"up{}": gauge(0, before=1, since=since)} for since in (24, 27)],
    "MqaDeviceFailed": [failed_at(25), failed_at(15)],
    "MqaNotReady": [{"mqa_ready{}": gauge(0, before=1, since=since)} for since in (9, 15)],
    "MqaRestarting": [
        {"process_start_time_seconds{}": counter(60, since=10, until=until)} for until in (12, 11)
    ],
    "MqaBackendExcluded": [{_EXCLUSIONS: gauge(1)}, {_EXCLUSIONS: gauge(0)}],
    "MqaGraphCheckFailed": [graphs(failures=1), graphs(failures=0)],
    "MqaInternalErrors": [
        calls("INTERNAL", counter(1, since=28, until=28)),
        calls("INTERNAL", counter(1, until=15)),
        calls("INVALID_ARGUMENT", counter(500)),
    ],
    "MqaOverloaded": [
        calls("RESOURCE_EXHAUSTED", counter(20)),
        calls("RESOURCE_EXHAUSTED", counter(5)),
        calls("RESOURCE_EXHAUSTED", counter(500, since=27)),
    ],
    "MqaDeadlinesMissed": [
        calls("DEADLINE_EXCEEDED", counter(20)),
        calls("DEADLINE_EXCEEDED", counter(5)),
    ],
    "MqaQueueSlow": [waits("queue", 20), waits("queue", 5), waits("kernel", 500)],
    "MqaTokensRefused": [
        calls("UNAUTHENTICATED", counter(1)),
        calls("UNAUTHENTICATED", counter(100, since=26, until=27)),
    ],
    "MqaCompilingWhileServing": [
        compiles(counter(1)),
        compiles(counter(1), ready=0),
        compiles(counter(20, since=20, until=22)),
    ],
    "MqaNanScores": [
        {"mqa_nan_scores_total{}": counter(1, since=28, until=28)},
        {"mqa_nan_scores_total{}": counter(1, until=15)},
    ],
    "MqaUnreadAppends": [
        {"mqa_unread_appends_total{}": counter(1, since=28, until=28)},
        {"mqa_unread_appends_total{}": counter(1, until=15)},
    ],
    "MqaDeviceMemoryHigh": [
        memory(gauge(97)),
        memory(gauge(92)),
        memory(gauge(97, before=92, since=25)),
    ],
}

CASES = {
    f"{alert}-{f'quiet{number}' if number else 'fires'}": Case(alert, number == 0, series)
    for alert, samples in _SAMPLES.items()
    for number, series in enumerate(samples)
}
