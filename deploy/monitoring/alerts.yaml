# Check them with `promtool test rules alerts.test.yaml`.
groups:
  - name: aenv-node
    rules:
      - alert: AenvDown
        expr: up{job=~"aenv.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} does not answer'
          description: "A node's sandboxes keep running without its server, but nobody can reach them. Read its log."
      - alert: AenvBlockdDown
        expr: aenv_server_blockd_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'aenv-blockd on {{ $labels.instance }} does not answer'
          description: "Guests' disks are stalled. Read blockd/log in the home."
      - alert: AenvPlatformFaults
        expr: sum by (instance, reason) (increase(aenv_server_sandboxes_ended_total{platform_fault="true"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: 'Sandboxes on {{ $labels.instance }} have ended as {{ $labels.reason }}'
          description: '`aenv outcome` lists them.'
      - alert: AenvApiErrors
        expr: |
          sum by (instance) (rate(aenv_server_http_requests_total{status=~"500|503|507"}[5m]))
            / sum by (instance) (rate(aenv_server_http_requests_total{route!~"/health|/metrics"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Over 5% of the calls to {{ $labels.instance }} fail'
          description: 'Its log has the cause of each, after "a request failed".'
      - alert: AenvSlowStarts
        expr: |
          histogram_quantile(0.9, sum by (instance, le) (
            rate(aenv_server_http_request_seconds_bucket{method="POST", route=~"(/v2)?/sandboxes"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'One create in ten on {{ $labels.instance }} takes over 10 seconds'
          description: "The dashboard's stages say where the time goes."
      - alert: AenvNodeFull
        expr: aenv_server_room_vms == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has no memory for another sandbox'
          description: 'It reclaims, parks, and then refuses creates with 429. Add memory or nodes.'
      - alert: AenvFilesRunningOut
        expr: |
          aenv_server_process_open_fds / aenv_server_process_max_fds > 0.8
            or aenv_blockd_process_open_fds / aenv_blockd_process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'A daemon on {{ $labels.instance }} has used 80% of its open files'
          description: '`aenv-server doctor` says what the limit should be.'
  - name: aenv-storage
    rules:
      - alert: AenvGuestsStalled
        expr: aenv_blockd_stalled_attachments > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: 'Guests on {{ $labels.instance }} are waiting for failing storage'
          description: 'They end as storage faults after --stall-seconds. `aenv-cache status --json` has the cause.'
      - alert: AenvStoreFailing
        expr: |
          rate(aenv_blockd_store_failures_total[5m]) / rate(aenv_blockd_store_requests_total[5m]) > 0.05
            or rate(aenv_server_store_failures_total[5m]) / rate(aenv_server_store_requests_total[5m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Over 5% of the requests from {{ $labels.instance }} to the store fail'
          description: 'Run `aenv-server doctor` there.'
      - alert: AenvNotDurable
        expr: aenv_blockd_backlog_age_seconds > 600
        labels: {severity: critical}
        annotations:
          summary: 'A capture has been on {{ $labels.instance }} alone for ten minutes'
          description: 'It would be lost with the node. The store is away, or slower than guests write.'
      - alert: AenvBacklogFull
        expr: aenv_blockd_backlog_bytes / aenv_blockd_backlog_bound_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The backlog on {{ $labels.instance }} is at 80% of its bound'
          description: 'Above --backlog-size, snapshots and forks wait for the store.'
      - alert: AenvDiskFull
        expr: aenv_blockd_disk_available_bytes / aenv_blockd_disk_bytes < 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The home's disk on {{ $labels.instance }} is 95% full"
          description: "The cache gives way first, and then guests' writes wait. `aenv-cache resize` makes room."
      - alert: AenvCacheTooSmall
        expr: |
          rate(aenv_blockd_cache_misses_total[15m])
            / (rate(aenv_blockd_cache_misses_total[15m]) + rate(aenv_blockd_cache_hits_total[15m])) > 0.5
            and rate(aenv_blockd_cache_evictions_total[15m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: 'Most reads on {{ $labels.instance }} miss a cache that is full'
          description: '`aenv-cache resize` raises its bound.'
  - name: aenv-cluster
    rules:
      - alert: AenvNodesAway
        expr: max(aenv_scheduler_nodes{state="away"}) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: 'Nodes that are away: {{ $value }}'
          description: 'Their running sandboxes are lost after --give-up-after. `aenv node list` names them.'
      - alert: AenvEtcdUnreachable
        expr: aenv_scheduler_etcd_up == 0 or aenv_gateway_etcd_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} cannot reach etcd'
          description: 'It goes on with the nodes that it last knew, and sees none come or go.'
      - alert: AenvNoScheduler
        expr: increase(aenv_gateway_blind_placements_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} reaches no scheduler'
          description: 'It places sandboxes at random, so starts are slower and nodes fill unevenly.'
      - alert: AenvClusterFull
        expr: sum(rate(aenv_scheduler_placements_total{outcome!="placed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'No node has room for new sandboxes'
          description: 'Add nodes, or end some sandboxes.'
      - alert: AenvGatewayErrors
        expr: |
          sum by (instance) (rate(aenv_gateway_http_requests_total{status=~"500|503|507", route!~"/health|/metrics"}[5m]))
            / sum by (instance) (rate(aenv_gateway_http_requests_total{route!~"/health|/metrics"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'Over 5% of the calls through {{ $labels.instance }} fail'
          description: "A failed call's X-Request-ID finds it in the gateway's log and the node's."
