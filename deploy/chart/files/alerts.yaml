# A Prometheus rule file. The chart narrows each job selector to its release, so every metric has one.
groups:
  - name: mqa-server
    rules:
      - alert: MqaNoServers
        expr: absent(up{job="mqa-server"})
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Prometheus knows of no server.
          action: Look for pending pods and free GPUs, then at the scrape settings.

      - alert: MqaServerDown
        expr: up{job="mqa-server"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          action: Read the end of its log. If it runs, check that the NetworkPolicy admits Prometheus.

      - alert: MqaDeviceFailed
        # The window keeps this firing through the restart that follows.
        expr: min_over_time(mqa_device_healthy{job="mqa-server"}[10m]) == 0
        labels: {severity: critical}
        annotations:
          summary: "The GPU of {{ $labels.instance }} failed or hung, and its caches are lost."
          action: Find the error in the previous container's log. If it recurs, run selftest on that GPU.

      - alert: MqaNotReady
        expr: mqa_ready{job="mqa-server"} == 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not been ready for 20 minutes."
          action: Ask /readyz why. If it is warming up, keep compiled kernels on a persistent volume.

      - alert: MqaRestarting
        expr: changes(process_start_time_seconds{job="mqa-server"}[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting, and loses its caches each time."
          action: See why the last container ended. If it was OOMKilled, raise its memory.

      - alert: MqaBackendExcluded
        expr: mqa_backend_exclusions_total{job="mqa-server"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} failed its {{ $labels.family }} check on {{ $labels.instance }}."
          action: Read the exclusions in mqa-server info, and report them with a selftest report.

      - alert: MqaGraphCheckFailed
        # Not increase(): the check can fail before the first scrape.
        expr: mqa_graph_check_failures_total{job="mqa-server"} > 0
        labels: {severity: warning}
        annotations:
          summary: "A graph replay was wrong on {{ $labels.instance }}, which now uses plain launches."
          action: Report it with a selftest report, and turn graphs off for that GPU and driver.

      - alert: MqaInternalErrors
        expr: increase(mqa_requests_total{job="mqa-server", status="INTERNAL"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.operation }} met a bug on {{ $labels.instance }}."
          action: Find the traceback in the log, and report it.

      - alert: MqaOverloaded
        expr: |
          sum without (operation, status) (rate(mqa_requests_total{job="mqa-server", status="RESOURCE_EXHAUSTED"}[5m]))
            / sum without (operation, status) (rate(mqa_requests_total{job="mqa-server"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses over 1% of calls for a limit."
          action: The log names the limit. Raise it, or spread the sequences over more pods.

      - alert: MqaDeadlinesMissed
        expr: |
          sum without (operation, status) (rate(mqa_requests_total{job="mqa-server", status="DEADLINE_EXCEEDED"}[5m]))
            / sum without (operation, status) (rate(mqa_requests_total{job="mqa-server"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of calls expire on {{ $labels.instance }}."
          action: Find the slow stage on the dashboard. Add pods if it is the queue, or lengthen the timeouts.

      - alert: MqaQueueSlow
        expr: |
          histogram_quantile(0.99, sum without (operation, stage) (
            rate(mqa_stage_duration_seconds_bucket{job="mqa-server", stage="queue"}[5m])
          )) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of calls wait 50 ms for the GPU of {{ $labels.instance }}."
          action: Batch more rows in a call, move prefill to other pods, or add pods.

      - alert: MqaTokensRefused
        expr: |
          sum without (operation, status) (rate(mqa_requests_total{job="mqa-server", status="UNAUTHENTICATED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps getting calls without a valid token."
          action: The log names the peer. Give it the current token, or shut it out.

      - alert: MqaCompilingWhileServing
        # `for` outlasts the window, so one warm-up does not count.
        expr: |
          increase(mqa_kernel_compiles_total{job="mqa-server"}[10m]) > 0 and mqa_ready{job="mqa-server"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps compiling kernels, and calls wait for each."
          action: Add the shapes that clients send to the cache's warm list. Warm V4's layers with a step of padding.

      - alert: MqaNanScores
        expr: increase(mqa_nan_scores_total{job="mqa-server"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A selection met NaN logits on {{ $labels.instance }}."
          action: Look for NaN in the model's queries, weights and keys, and in imported blocks.

      - alert: MqaUnreadAppends
        expr: increase(mqa_unread_appends_total{job="mqa-server"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.instance }} append tokens that none of their rows reads."
          action: Check that the scheduler's slots, block tables and context lengths agree.

      - alert: MqaDeviceMemoryHigh
        # Caches alone may take 90%.
        expr: |
          mqa_device_memory_bytes{job="mqa-server"} / mqa_device_memory_limit_bytes{job="mqa-server"} > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds over 95% of its GPU's memory."
          action: Delete unused caches, or lower max-cache-bytes or max-scratch-bytes.
