# Alert rules for Prometheus. The first expects the scrape job to be called farspan.
groups:
  - name: farspan
    rules:
      - alert: FarspanNodeDown
        expr: up{job="farspan"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          description: "Look at `systemctl status farspan` there."
      - alert: FarspanServiceHasNoTarget
        expr: max without (target) (farspan_target_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Every target of {{ $labels.service }} is down."
          description: "`farspan probe TARGET` shows which step fails."
      - alert: FarspanTargetDown
        expr: farspan_target_up == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.target }} of {{ $labels.service }} is down."
          description: "`farspan status` says why."
      - alert: FarspanTrunkDown
        expr: farspan_trunk_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "There is no path to {{ $labels.node }}."
          description: "`farspan mesh nodes` has the last error."
      - alert: FarspanTrunkLossy
        expr: farspan_trunk_loss_ratio > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The trunk to {{ $labels.node }} loses over a tenth of its packets."
          description: "`farspan doctor` shows whether they are lost on this host."
      - alert: FarspanCertificateExpiring
        # One that lives for days has under a week left from the start.
        expr: >-
          farspan_certificate_expiry_seconds - time() < 7 * 86400
          unless farspan_certificate_expiry_seconds - time()
          > (farspan_certificate_expiry_seconds - farspan_certificate_start_seconds) / 4
        for: 1h
        labels: { severity: critical }
        annotations:
          summary: "The certificate of {{ $labels.service }} has under a week left."
          description: "`farspan status` says why it is not renewed."
      - alert: FarspanMemoryNearlySpent
        expr: farspan_memory_used_bytes / farspan_memory_limit_bytes > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Buffered flow data is near `memory_limit`."
          description: "Look for slow readers, or raise the limit."
      - alert: FarspanReloadRefused
        expr: increase(farspan_reloads_total{outcome="refused"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A reload was refused, so the file is not what runs."
          description: "`farspan check` says why."
      - alert: FarspanRevisionRefused
        expr: farspan_fleet_refused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The node does not run the revision that it should."
          description: "`farspan fleet nodes` says why."
      - alert: FarspanEtcdUnreachable
        expr: farspan_fleet_up == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The node serves its last good revision, and hears of no new one."
          description: "`farspan status` has the error."
      - alert: FarspanRecordsFailing
        expr: farspan_records_up == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Flow records do not reach the store or ClickHouse."
          description: "`farspan status` says why."
      - alert: FarspanFlood
        expr: sum without (mode) (farspan_shield_rules) > 0
        labels: { severity: warning }
        annotations:
          summary: "The shield has a rule against a flood on {{ $labels.service }}."
          description: "`farspan shield rules` shows it, and whether it is enforced."
      - alert: FarspanOverloaded
        expr: farspan_shield_overloaded == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} has a surge that no rule explains."
          description: "`farspan query --since 10m --by client` shows who it is."
      - alert: FarspanBlockListStale
        expr: farspan_shield_list_up == 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The last good list stands in for {{ $labels.file }}."
          description: "`farspan shield lists` says why."
      - alert: FarspanPoolTimeouts
        expr: increase(farspan_postgres_queue_timeouts_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Clients of {{ $labels.database }} have waited in vain for a backend."
          description: "Look for long transactions, or raise `pool_size`."
      - alert: FarspanVpnPoolNearlySpent
        expr: farspan_vpn_tunnels / farspan_vpn_capacity_tunnels > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The VPN of {{ $labels.service }} has few addresses left."
          description: "Widen its `pool`."
      - alert: FarspanSandboxMissing
        expr: farspan_sandbox_up == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The worker runs without {{ $labels.layer }}."
          description: "`farspan doctor` says what is missing."
