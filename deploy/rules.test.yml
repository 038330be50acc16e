# promtool test rules deploy/rules.test.yml
# In each test, the instance "bad" has the fault, and the others come near it without.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: ratios are recorded for a busy daemon and not for an idle one
    interval: 1m
    input_series:
      - {series: 'spectune_target_only_seconds_total{instance="busy"}', values: 0+60x10}
      - {series: 'spectune_decode_seconds_total{instance="busy"}', values: 0+30x10}
      - {series: 'spectune_target_only_seconds_total{instance="idle"}', values: 9+0x10}
      - {series: 'spectune_decode_seconds_total{instance="idle"}', values: 5+0x10}
      - {series: 'spectune_spec_decode_num_accepted_tokens_total{instance="busy"}', values: 0+60x10}
      - {series: 'spectune_spec_decode_num_draft_tokens_total{instance="busy"}', values: 0+240x10}
      - {series: 'spectune_generation_tokens_total{instance="busy"}', values: 0+120x10}
      - {series: 'spectune_time_to_first_token_seconds_bucket{le="2"}', values: 0+60x10}
      - {series: 'spectune_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+60x10}
    promql_expr_test:
      - expr: instance:spectune_speedup:ratio_rate5m + 0
        eval_time: 10m
        exp_samples: [{labels: '{instance="busy"}', value: 2}]
      - expr: instance:spectune_acceptance:ratio_rate5m + 0
        eval_time: 10m
        exp_samples: [{labels: '{instance="busy"}', value: 0.25}]
      - expr: instance:spectune_generation_tokens:rate5m + 0
        eval_time: 10m
        exp_samples: [{labels: '{instance="busy"}', value: 2}]
      - expr: instance:spectune_time_to_first_token_seconds:p95_rate5m + 0
        eval_time: 10m
        exp_samples: [{labels: '{}', value: 1.9}]

  - name: a lasting loss alerts, but not a break-even or a trickle of work
    interval: 1m
    input_series:
      - {series: 'spectune_target_only_seconds_total{instance="bad"}', values: 0+40x30}
      - {series: 'spectune_decode_seconds_total{instance="bad"}', values: 0+50x30}
      - {series: 'spectune_target_only_seconds_total{instance="even"}', values: 0+49x30}
      - {series: 'spectune_decode_seconds_total{instance="even"}', values: 0+50x30}
      - {series: 'spectune_target_only_seconds_total{instance="trickle"}', values: 0+0.1x30}
      - {series: 'spectune_decode_seconds_total{instance="trickle"}', values: 0+0.2x30}
    alert_rule_test:
      - {alertname: SpectuneSlowerThanTargetOnly, eval_time: 10m, exp_alerts: []}
      - alertname: SpectuneSlowerThanTargetOnly
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad runs at 0.80 of its speed with no draft.
              description: See `spectune status`. Is the tuner frozen, or --no-tune set?

  - name: resets of both regimes count together, and a few changes of task are fine
    interval: 1m
    input_series:
      - {series: 'spectune_resets_total{instance="bad",regime="greedy"}', values: 0+0.8x40}
      - {series: 'spectune_resets_total{instance="bad",regime="sampled"}', values: 0+0.8x40}
      - {series: 'spectune_resets_total{instance="varied",regime="greedy"}', values: 0+0.5x40}
    alert_rule_test:
      - {alertname: SpectuneResetsFlapping, eval_time: 15m, exp_alerts: []}
      - alertname: SpectuneResetsFlapping
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad sees a change of task more than once a minute.
              description: Raise --change-tokens or --change-margin, so that the tuner can settle.

  - name: a step that does not end alerts, but not slow steps or none
    interval: 1m
    input_series:
      - {series: 'spectune_step_running_seconds{instance="bad"}', values: 0+60x4}
      - {series: 'spectune_step_running_seconds{instance="slow"}', values: 0 60 20 80 40}
      - {series: 'spectune_step_running_seconds{instance="idle"}', values: 0+0x4}
    alert_rule_test:
      - {alertname: SpectuneEngineStalled, eval_time: 2m, exp_alerts: []}
      - alertname: SpectuneEngineStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: bad has been in one step for over two minutes.
              description: Check the GPU, RPC workers and swap. If prompts are just slow, lower -ub.

  - name: a growing queue alerts, but not a steady one or a burst that drains
    interval: 1m
    input_series:
      - {series: 'spectune_requests_waiting{instance="bad"}', values: 0+2x20}
      - {series: 'spectune_requests_waiting{instance="steady"}', values: 8+0x20}
      - {series: 'spectune_requests_waiting{instance="burst"}', values: 0 100-4x19}
    alert_rule_test:
      - {alertname: SpectuneQueueGrowing, eval_time: 8m, exp_alerts: []}
      - alertname: SpectuneQueueGrowing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Requests reach bad faster than it answers them.
              description: Raise -np, or serve a smaller model. At --max-queue, clients get 429.

  - name: failed saves alert until they stop
    interval: 1m
    input_series:
      - {series: 'spectune_state_save_failures_total{instance="bad"}', values: 0+2x10 20+0x10}
      - {series: 'spectune_state_save_failures_total{instance="mended"}', values: 7+0x20}
    alert_rule_test:
      - alertname: SpectuneStateNotSaved
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad cannot save what it learns.
              description: Its log says why, such as a full disk, a read-only folder or a newer file.
      - {alertname: SpectuneStateNotSaved, eval_time: 18m, exp_alerts: []}

  - name: a daemon that stays down alerts, but not a restart
    interval: 1m
    input_series:
      - {series: 'up{job="spectune",instance="bad"}', values: 1 0 0 0 0}
      - {series: 'up{job="spectune",instance="restarted"}', values: 1 1 1 0 1}
    alert_rule_test:
      - alertname: SpectuneDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: spectune, instance: bad, severity: critical}
            exp_annotations:
              summary: bad cannot be scraped.
              description: See `systemctl status spectune`. With --protect-metrics, Prometheus needs a key.

  - name: a queue that stays full alerts, but not one that is half full
    interval: 1m
    input_series:
      - {series: 'spectune_requests_waiting{instance="bad"}', values: 256+0x20}
      - {series: 'spectune_queue_limit_requests{instance="bad"}', values: 256+0x20}
      - {series: 'spectune_requests_waiting{instance="busy"}', values: 128+0x20}
      - {series: 'spectune_queue_limit_requests{instance="busy"}', values: 256+0x20}
    alert_rule_test:
      - alertname: SpectuneQueueFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: The queue of bad is full.
              description: The dashboard shows whose requests wait. Slow that client, or raise -np.

  - name: steady failures alert, but not a single one
    interval: 1m
    input_series:
      - {series: 'spectune_failures_total{instance="bad"}', values: 0+1x20}
      - {series: 'spectune_failures_total{instance="once"}', values: 0 0 0 1+0x17}
    alert_rule_test:
      - alertname: SpectuneFailingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: Requests keep failing on bad.
              description: Its log has the id and the cause of each.

  - name: steady refusals alert, but not a burst or a client's probes
    interval: 1m
    input_series:
      - {series: 'spectune_refusals_total{instance="bad", status="401", cause="bad_key"}', values: 0+5x20}
      - {series: 'spectune_refusals_total{instance="burst", status="429", cause="queue_full"}', values: 0 0 0 90+0x17}
      - {series: 'spectune_refusals_total{instance="probed", status="404", cause="no_such_route"}', values: 0+5x20}
    alert_rule_test:
      - alertname: SpectuneRefusingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, status: "401", cause: bad_key}
            exp_annotations:
              summary: "bad keeps answering 401: bad_key."
              description: Its log has a sample, with keys and addresses, as `request refused`.

  - name: a failed reload alerts at once
    interval: 1m
    input_series:
      - {series: 'spectune_reload_failures_total{instance="bad"}', values: 0 0 1 1}
      - {series: 'spectune_reload_failures_total{instance="fine"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: SpectuneReloadFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad could not reload.
              description: A key that you removed may still work. Its log says why.
