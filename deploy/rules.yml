groups:
  - name: spectune.records
    rules:
      # An idle daemon has no ratios, in place of 0 / 0.
      - record: instance:spectune_speedup:ratio_rate5m
        expr: >
          rate(spectune_target_only_seconds_total[5m])
          / (rate(spectune_decode_seconds_total[5m]) > 0)
      - record: instance:spectune_acceptance:ratio_rate5m
        expr: >
          rate(spectune_spec_decode_num_accepted_tokens_total[5m])
          / (rate(spectune_spec_decode_num_draft_tokens_total[5m]) > 0)
      - record: instance:spectune_generation_tokens:rate5m
        expr: rate(spectune_generation_tokens_total[5m])
      - record: instance:spectune_time_to_first_token_seconds:p95_rate5m
        expr: histogram_quantile(0.95, rate(spectune_time_to_first_token_seconds_bucket[5m]))

  - name: spectune.alerts
    rules:
      - alert: SpectuneSlowerThanTargetOnly
        # Exploring costs a few percent, and a few seconds of work are mostly luck.
        expr: >
          instance:spectune_speedup:ratio_rate5m < 0.95
          and rate(spectune_decode_seconds_total[5m]) > 0.02
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} runs at {{ $value | printf "%.2f" }} of its speed with no draft.'
          description: See `spectune status`. Is the tuner frozen, or --no-tune set?

      - alert: SpectuneResetsFlapping
        expr: sum without (regime) (increase(spectune_resets_total[15m])) > 15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sees a change of task more than once a minute."
          description: Raise --change-tokens or --change-margin, so that the tuner can settle.

      - alert: SpectuneEngineStalled
        # Well before the unit's watchdog restarts the daemon.
        expr: spectune_step_running_seconds > 120
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has been in one step for over two minutes."
          description: Check the GPU, RPC workers and swap. If prompts are just slow, lower -ub.

      - alert: SpectuneQueueGrowing
        expr: spectune_requests_waiting > 4 and delta(spectune_requests_waiting[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests reach {{ $labels.instance }} faster than it answers them."
          description: Raise -np, or serve a smaller model. At --max-queue, clients get 429.

      - alert: SpectuneQueueFull
        # A queue that stays full has stopped growing.
        expr: avg_over_time(spectune_requests_waiting[2m]) >= 0.9 * spectune_queue_limit_requests
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The queue of {{ $labels.instance }} is full."
          description: The dashboard shows whose requests wait. Slow that client, or raise -np.

      - alert: SpectuneFailingRequests
        expr: increase(spectune_failures_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests keep failing on {{ $labels.instance }}."
          description: Its log has the id and the cause of each.

      - alert: SpectuneRefusingRequests
        # Clients probe for routes, and agents overflow the context in order to compact it.
        expr: >
          rate(spectune_refusals_total{cause!~"no_such_route|not_supported|context_overflow"}[5m])
          > 1 / 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps answering {{ $labels.status }}: {{ $labels.cause }}."
          description: Its log has a sample, with keys and addresses, as `request refused`.

      - alert: SpectuneReloadFailed
        expr: increase(spectune_reload_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not reload."
          description: A key that you removed may still work. Its log says why.

      - alert: SpectuneStateNotSaved
        # A failed save is tried again every --save-seconds, so this lasts until one works.
        expr: increase(spectune_state_save_failures_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot save what it learns."
          description: Its log says why, such as a full disk, a read-only folder or a newer file.

      - alert: SpectuneDown
        expr: up{job="spectune"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: See `systemctl status spectune`. With --protect-metrics, Prometheus needs a key.
