{{- define "aenv.policyHead" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "aenv.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "aenv.selector" . | nindent 6 }}
  policyTypes: [Ingress]
{{- end -}}

{{- if .Values.networkPolicy.enabled }}
{{- $anyPart := dict "podSelector" (dict "matchLabels" (include "aenv.releaseSelector" . | fromYaml)) }}
{{- $nodes := dict "podSelector" (dict "matchLabels" (include "aenv.selector" (list . "node") | fromYaml)) }}
{{ include "aenv.policyHead" (list . "gateway") }}
  ingress:
    - ports: [{port: 8080, protocol: TCP}, {port: 8443, protocol: TCP}]
      {{- with .Values.networkPolicy.gatewayFrom }}
      # Nodes drain themselves through a gateway.
      from: {{ append . $nodes | toJson }}
      {{- end }}
---
{{ include "aenv.policyHead" (list . "scheduler") }}
  ingress:
    - ports: [{port: 9090, protocol: TCP}]
      from: [{{ toJson $anyPart }}]
---
{{ include "aenv.policyHead" (list . "node") }}
  ingress:
    - ports: [{port: 8001, protocol: TCP}]
      from: [{{ toJson $anyPart }}]
    - ports: [{port: 8002, protocol: TCP}]
      from: [{{ toJson $nodes }}]
{{- end }}
