{{- $own := .Values.metrics -}}
{{- if and $own.podMonitor.enabled (not $own.enabled) }}
{{- fail "metrics.podMonitor.enabled needs metrics.enabled" }}
{{- end }}

{{- if and $own.enabled .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "aenv.metadata" (list . "metrics") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "aenv.releaseSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9464, protocol: TCP}]
      from: {{ $own.from | default (list (dict "namespaceSelector" dict)) | toJson }}
{{- end }}

{{- if $own.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "aenv.metadata" (list . "metrics") | nindent 2 }}
    {{- with $own.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # So that the job is called aenv, as the alerts expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "aenv.releaseSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
