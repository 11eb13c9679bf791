# For `promtool test rules`: each alert is quiet while all is well, and then fires.
rule_files: [../../packaging/alerts.yml]

tests:
  - interval: 1m
    input_series:
      - { series: 'wappa_mount_up{dir="/a"}', values: 1 0 1 0 0 0 }
    alert_rule_test:
      - { alertname: WappaMountDown, eval_time: 1m, exp_alerts: [] }
      - { alertname: WappaMountDown, eval_time: 2m, exp_alerts: [] }
      - alertname: WappaMountDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { dir: /a, severity: critical }
            exp_annotations: { summary: "/a has failed or hangs; see `wappa status`" }

  - interval: 1m
    input_series:
      - { series: 'wappa_errors_total{dir="/a", kind="checksum"}', values: 0 0 3 }
    alert_rule_test:
      - { alertname: WappaErrors, eval_time: 1m, exp_alerts: [] }
      - alertname: WappaErrors
        eval_time: 2m
        exp_alerts:
          - exp_labels: { dir: /a, severity: critical, kind: checksum }
            exp_annotations: { summary: "/a has had checksum errors; run `wappa scrub`" }

  - interval: 1m
    input_series:
      - { series: 'wappa_last_scrub_damaged{dir="/a"}', values: 0 1 0 }
    alert_rule_test:
      - { alertname: WappaScrubFoundDamage, eval_time: 0m, exp_alerts: [] }
      - { alertname: WappaScrubFoundDamage, eval_time: 2m, exp_alerts: [] }
      - alertname: WappaScrubFoundDamage
        eval_time: 1m
        exp_alerts:
          - exp_labels: { dir: /a, severity: critical }
            exp_annotations: { summary: "The last scrub of /a found damage" }

  - interval: 1m
    input_series:
      - { series: 'wappa_size_bytes{dir="/a"}', values: 100x30 }
      - { series: 'wappa_free_bytes{dir="/a"}', values: 11x14 5x15 }
    alert_rule_test:
      - { alertname: WappaLowOnSpace, eval_time: 14m, exp_alerts: [] }
      - { alertname: WappaLowOnSpace, eval_time: 20m, exp_alerts: [] }
      - alertname: WappaLowOnSpace
        eval_time: 26m
        exp_alerts:
          - exp_labels: { dir: /a, severity: warning }
            exp_annotations: { summary: "/a has 5% of its space left" }

  - interval: 1m
    input_series:
      - { series: 'wappa_recoveries_total{dir="/a"}', values: 2x9 3x80 }
    alert_rule_test:
      - { alertname: WappaRecovered, eval_time: 9m, exp_alerts: [] }
      - { alertname: WappaRecovered, eval_time: 80m, exp_alerts: [] }
      - alertname: WappaRecovered
        eval_time: 11m
        exp_alerts:
          - exp_labels: { dir: /a, severity: warning }
            exp_annotations: { summary: "/a has recovered from a crash in the last hour" }

  # The test's clock starts at zero, so this scrub is five weeks old after one minute.
  - interval: 1m
    input_series:
      - { series: 'wappa_last_scrub_timestamp_seconds{dir="/a"}', values: -3023940x3 }
    alert_rule_test:
      - { alertname: WappaScrubOverdue, eval_time: 1m, exp_alerts: [] }
      - alertname: WappaScrubOverdue
        eval_time: 2m
        exp_alerts:
          - exp_labels: { dir: /a, severity: warning }
            exp_annotations: { summary: "/a has not been scrubbed for five weeks" }
