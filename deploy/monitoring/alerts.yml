# Prometheus rules. Every gateway reports the same figures from Postgres, hence each `max`.
groups:
  - name: aida-service
    rules:
      - alert: AidaNoGateway
        expr: absent(aida_postgres_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway can be scraped.
      - alert: AidaPostgresUnreachable
        expr: aida_postgres_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't reach Postgres, so its calls fail."
      - alert: AidaNoTriton
        expr: aida_triton_servers_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No Triton server answers {{ $labels.instance }}, so its calls fail."
      - alert: AidaNoLiveRelease
        expr: max(aida_postgres_up) == 1 unless count(aida_release_state{state="live"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No release is live.
      - alert: AidaCallsFailing
        # A caller's own mistakes, such as an unknown patient, are left out.
        expr: >-
          sum by (method) (rate(aida_calls_total{status=~"INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|FAILED_PRECONDITION"}[5m]))
          / sum by (method) (rate(aida_calls_total[5m])) > 0.02
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.method }} calls fail."
      - alert: AidaSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(aida_stage_seconds_bucket{stage="total"}[10m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One answer in twenty takes over {{ $value | humanizeDuration }}."
      - alert: AidaFeedStalled
        expr: max by (feed) (aida_feed_stalled) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The feed {{ $labels.feed }} has stalled, so calls that read a history abstain."
      - alert: AidaFeedRejecting
        expr: max by (feed) (delta(aida_feed_set_aside[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages of the feed {{ $labels.feed }} were set aside."

  - name: aida-model
    rules:
      # The gateway's tests allow for being looked at continuously, so these need no `for`.
      - alert: AidaAbstainsMore
        expr: max by (release) (aida_alarm{signal="abstention"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.release }} abstains more than it did. See `aida monitor`."
      - alert: AidaDoctorsAgreeLess
        expr: max by (release) (aida_alarm{signal="agreement"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "Doctors agree with {{ $labels.release }} less than they did. See `aida monitor`."
      - alert: AidaFewOutcomes
        expr: >-
          max by (release) (aida_outcomes_known) < 0.2
          and on (release) aida_visits > 1000
          and on (release) aida_release_state{state="live", release!~"next-visit:.*"}
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "Few visits of {{ $labels.release }} have a doctor's diagnosis, so a fall in agreement would go unseen."
      - alert: AidaShadowWorse
        expr: >-
          min by (release, against) (aida_shadow_verdict) == -1
          and on (release) aida_release_state{state="shadow"}
        labels: {severity: info}
        annotations:
          summary: "The shadow {{ $labels.release }} does worse than {{ $labels.against }}."
      - alert: AidaFiguresStale
        expr: >-
          (time() - max(aida_report_timestamp_seconds) > 6 * 3600)
          or (max(aida_postgres_up) == 1 unless max(aida_report_timestamp_seconds))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The monitoring figures are old or missing, so the alarms can't sound.
