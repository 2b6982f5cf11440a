# In each case the instance `bad` must raise the alert and `good` must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad",job="aenv"}', values: 0x60}
      - {series: 'up{instance="good",job="aenv"}', values: 1x60}
      - {series: 'up{instance="other",job="other"}', values: 0x60}
    alert_rule_test:
      - alertname: AenvDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, job: aenv}
            exp_annotations:
              summary: 'bad does not answer'
              description: "A node's sandboxes keep running without its server, but nobody can reach them. Read its log."
  - interval: 1m
    input_series:
      - {series: 'aenv_server_blockd_up{instance="bad"}', values: 0x60}
      - {series: 'aenv_server_blockd_up{instance="good"}', values: 1x29 0 1x30}
    alert_rule_test:
      - alertname: AenvBlockdDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: 'aenv-blockd on bad does not answer'
              description: "Guests' disks are stalled. Read blockd/log in the home."
  - interval: 1m
    input_series:
      - {series: 'aenv_server_sandboxes_ended_total{instance="bad",platform_fault="true",reason="vmm_crash"}', values: 0x25 1x35}
      - {series: 'aenv_server_sandboxes_ended_total{instance="good",platform_fault="true",reason="vmm_crash"}', values: 3x60}
      - {series: 'aenv_server_sandboxes_ended_total{instance="good",platform_fault="false",reason="killed"}', values: 0+5x60}
    alert_rule_test:
      - alertname: AenvPlatformFaults
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, reason: vmm_crash}
            exp_annotations:
              summary: 'Sandboxes on bad have ended as vmm_crash'
              description: '`aenv outcome` lists them.'
  - interval: 1m
    input_series:
      - {series: 'aenv_server_http_requests_total{instance="bad",route="/sandboxes",status="503"}', values: 0+10x60}
      - {series: 'aenv_server_http_requests_total{instance="good",route="/sandboxes",status="503"}', values: 0+1x60}
      - {series: 'aenv_server_http_requests_total{instance="bad",route="/sandboxes",status="201"}', values: 0+90x60}
      - {series: 'aenv_server_http_requests_total{instance="good",route="/sandboxes",status="201"}', values: 0+99x60}
      - {series: 'aenv_server_http_requests_total{instance="bad",route="/health",status="200"}', values: 0+900x60}
      - {series: 'aenv_server_http_requests_total{instance="good",route="/health",status="200"}', values: 0+900x60}
    alert_rule_test:
      - alertname: AenvApiErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'Over 5% of the calls to bad fail'
              description: 'Its log has the cause of each, after "a request failed".'
  - interval: 1m
    input_series:
      - {series: 'aenv_server_http_request_seconds_bucket{instance="bad",method="POST",route="/v2/sandboxes",le="10"}', values: 0+5x60}
      - {series: 'aenv_server_http_request_seconds_bucket{instance="good",method="POST",route="/v2/sandboxes",le="10"}', values: 0+10x60}
      - {series: 'aenv_server_http_request_seconds_bucket{instance="bad",method="POST",route="/v2/sandboxes",le="30"}', values: 0+10x60}
      - {series: 'aenv_server_http_request_seconds_bucket{instance="good",method="POST",route="/v2/sandboxes",le="30"}', values: 0+10x60}
      - {series: 'aenv_server_http_request_seconds_bucket{instance="bad",method="POST",route="/v2/sandboxes",le="+Inf"}', values: 0+10x60}
      - {series: 'aenv_server_http_request_seconds_bucket{instance="good",method="POST",route="/v2/sandboxes",le="+Inf"}', values: 0+10x60}
    alert_rule_test:
      - alertname: AenvSlowStarts
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'One create in ten on bad takes over 10 seconds'
              description: "The dashboard's stages say where the time goes."
  - interval: 1m
    input_series:
      - {series: 'aenv_server_room_vms{instance="bad"}', values: 0x60}
      - {series: 'aenv_server_room_vms{instance="good"}', values: 9x25 0x4 9x30}
    alert_rule_test:
      - alertname: AenvNodeFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'bad has no memory for another sandbox'
              description: 'It reclaims, parks, and then refuses creates with 429. Add memory or nodes.'
  - interval: 1m
    input_series:
      - {series: 'aenv_blockd_process_open_fds{instance="bad"}', values: 90x60}
      - {series: 'aenv_blockd_process_open_fds{instance="good"}', values: 10x60}
      - {series: 'aenv_blockd_process_max_fds{instance="bad"}', values: 100x60}
      - {series: 'aenv_blockd_process_max_fds{instance="good"}', values: 100x60}
      - {series: 'aenv_server_process_open_fds{instance="bad"}', values: 10x60}
      - {series: 'aenv_server_process_open_fds{instance="good"}', values: 10x60}
      - {series: 'aenv_server_process_max_fds{instance="bad"}', values: 100x60}
      - {series: 'aenv_server_process_max_fds{instance="good"}', values: 100x60}
    alert_rule_test:
      - alertname: AenvFilesRunningOut
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'A daemon on bad has used 80% of its open files'
              description: '`aenv-server doctor` says what the limit should be.'
  - interval: 1m
    input_series:
      - {series: 'aenv_blockd_stalled_attachments{instance="bad"}', values: 2x60}
      - {series: 'aenv_blockd_stalled_attachments{instance="good"}', values: 0x60}
    alert_rule_test:
      - alertname: AenvGuestsStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: 'Guests on bad are waiting for failing storage'
              description: 'They end as storage faults after --stall-seconds. `aenv-cache status --json` has the cause.'
  - interval: 1m
    input_series:
      - {series: 'aenv_blockd_store_failures_total{instance="bad"}', values: 0+10x60}
      - {series: 'aenv_blockd_store_failures_total{instance="good"}', values: 0+1x60}
      - {series: 'aenv_blockd_store_requests_total{instance="bad"}', values: 0+100x60}
      - {series: 'aenv_blockd_store_requests_total{instance="good"}', values: 0+100x60}
    alert_rule_test:
      - alertname: AenvStoreFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'Over 5% of the requests from bad to the store fail'
              description: 'Run `aenv-server doctor` there.'
  - interval: 1m
    input_series:
      - {series: 'aenv_blockd_backlog_age_seconds{instance="bad"}', values: 0+60x60}
      - {series: 'aenv_blockd_backlog_age_seconds{instance="good"}', values: 30x60}
    alert_rule_test:
      - alertname: AenvNotDurable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: 'A capture has been on bad alone for ten minutes'
              description: 'It would be lost with the node. The store is away, or slower than guests write.'
  - interval: 1m
    input_series:
      - {series: 'aenv_blockd_backlog_bytes{instance="bad"}', values: 90x60}
      - {series: 'aenv_blockd_backlog_bytes{instance="good"}', values: 70x60}
      - {series: 'aenv_blockd_backlog_bound_bytes{instance="bad"}', values: 100x60}
      - {series: 'aenv_blockd_backlog_bound_bytes{instance="good"}', values: 100x60}
    alert_rule_test:
      - alertname: AenvBacklogFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'The backlog on bad is at 80% of its bound'
              description: 'Above --backlog-size, snapshots and forks wait for the store.'
  - interval: 1m
    input_series:
      - {series: 'aenv_blockd_disk_available_bytes{instance="bad"}', values: 4x60}
      - {series: 'aenv_blockd_disk_available_bytes{instance="good"}', values: 6x60}
      - {series: 'aenv_blockd_disk_bytes{instance="bad"}', values: 100x60}
      - {series: 'aenv_blockd_disk_bytes{instance="good"}', values: 100x60}
    alert_rule_test:
      - alertname: AenvDiskFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "The home's disk on bad is 95% full"
              description: "The cache gives way first, and then guests' writes wait. `aenv-cache resize` makes room."
  - interval: 1m
    input_series:
      - {series: 'aenv_blockd_cache_misses_total{instance="bad"}', values: 0+9x60}
      - {series: 'aenv_blockd_cache_misses_total{instance="good"}', values: 0+9x60}
      - {series: 'aenv_blockd_cache_hits_total{instance="bad"}', values: 0+1x60}
      - {series: 'aenv_blockd_cache_hits_total{instance="good"}', values: 0+1x60}
      - {series: 'aenv_blockd_cache_evictions_total{instance="bad"}', values: 0+1x60}
      - {series: 'aenv_blockd_cache_evictions_total{instance="good"}', values: 0x60}
    alert_rule_test:
      - alertname: AenvCacheTooSmall
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad}
            exp_annotations:
              summary: 'Most reads on bad miss a cache that is full'
              description: '`aenv-cache resize` raises its bound.'
  - interval: 1m
    input_series:
      - {series: 'aenv_scheduler_nodes{instance="bad",state="away"}', values: 0x20 1x40}
      - {series: 'aenv_scheduler_nodes{instance="good",state="away"}', values: 0x20 1x40}
      - {series: 'aenv_scheduler_nodes{instance="bad",state="ready"}', values: 5x60}
      - {series: 'aenv_scheduler_nodes{instance="good",state="ready"}', values: 5x60}
    alert_rule_test:
      - {alertname: AenvNodesAway, eval_time: 10m}
      - alertname: AenvNodesAway
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 'Nodes that are away: 1'
              description: 'Their running sandboxes are lost after --give-up-after. `aenv node list` names them.'
  - interval: 1m
    input_series:
      - {series: 'aenv_gateway_etcd_up{instance="bad"}', values: 0x60}
      - {series: 'aenv_gateway_etcd_up{instance="good"}', values: 1x60}
    alert_rule_test:
      - alertname: AenvEtcdUnreachable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'bad cannot reach etcd'
              description: 'It goes on with the nodes that it last knew, and sees none come or go.'
  - interval: 1m
    input_series:
      - {series: 'aenv_gateway_blind_placements_total{instance="bad"}', values: 0+3x60}
      - {series: 'aenv_gateway_blind_placements_total{instance="good"}', values: 7x60}
    alert_rule_test:
      - alertname: AenvNoScheduler
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 'bad reaches no scheduler'
              description: 'It places sandboxes at random, so starts are slower and nodes fill unevenly.'
  - interval: 1m
    input_series:
      - {series: 'aenv_scheduler_placements_total{instance="bad",outcome="last_resort"}', values: 0x10 1+1x50}
      - {series: 'aenv_scheduler_placements_total{instance="good",outcome="last_resort"}', values: 0x60}
      - {series: 'aenv_scheduler_placements_total{instance="bad",outcome="placed"}', values: 0+9x60}
      - {series: 'aenv_scheduler_placements_total{instance="good",outcome="placed"}', values: 0+9x60}
    alert_rule_test:
      - {alertname: AenvClusterFull, eval_time: 10m}
      - alertname: AenvClusterFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 'No node has room for new sandboxes'
              description: 'Add nodes, or end some sandboxes.'
  - interval: 1m
    input_series:
      - {series: 'aenv_gateway_http_requests_total{instance="bad",route="/sandboxes",status="503"}', values: 0+10x60}
      - {series: 'aenv_gateway_http_requests_total{instance="good",route="/sandboxes",status="503"}', values: 0+1x60}
      - {series: 'aenv_gateway_http_requests_total{instance="bad",route="/sandboxes",status="201"}', values: 0+90x60}
      - {series: 'aenv_gateway_http_requests_total{instance="good",route="/sandboxes",status="201"}', values: 0+99x60}
    alert_rule_test:
      - alertname: AenvGatewayErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: 'Over 5% of the calls through bad fail'
              description: "A failed call's X-Request-ID finds it in the gateway's log and the node's."
