# Prometheus's alert rules for the output of `wappa metrics`. tests/package/alerts.yml tests them.
groups:
  - name: wappa
    rules:
      - alert: WappaMountDown
        expr: wappa_mount_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dir }} has failed or hangs; see `wappa status`"

      # The rule looks at the count and not at its growth, so it also fires for errors that came before
      # the first scrape. The count starts again at a mount or a recovery.
      - alert: WappaErrors
        expr: wappa_errors_total > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dir }} has had {{ $labels.kind }} errors; run `wappa scrub`"

      - alert: WappaScrubFoundDamage
        expr: wappa_last_scrub_damaged == 1
        labels: { severity: critical }
        annotations:
          summary: "The last scrub of {{ $labels.dir }} found damage"

      - alert: WappaLowOnSpace
        expr: wappa_free_bytes / wappa_size_bytes < 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dir }} has {{ $value | humanizePercentage }} of its space left"

      - alert: WappaRecovered
        expr: increase(wappa_recoveries_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dir }} has recovered from a crash in the last hour"

      - alert: WappaScrubOverdue
        expr: time() - wappa_last_scrub_timestamp_seconds > 35 * 86400
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dir }} has not been scrubbed for five weeks"
