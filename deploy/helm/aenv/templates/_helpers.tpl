{{/* A helper that is about one part takes (list $ "PART"), where PART is gateway, scheduler or node. */}}

{{- define "aenv.releaseSelector" -}}
app.kubernetes.io/name: aenv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "aenv.selector" -}}
{{ include "aenv.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ "SUFFIX"). */}}
{{- define "aenv.metadata" -}}
{{- $ := first . -}}
name: {{ $.Release.Name }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "aenv.releaseSelector" $ | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "aenv.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "aenv.podMetadata" -}}
{{- $ := first . -}}
{{- $part := last . -}}
{{- $read := list $.Values.secrets.clusterSecret -}}
{{- if ne $part "gateway" }}{{ $read = concat $read (list $.Values.store.accessKeyId $.Values.store.secretAccessKey) }}{{ end -}}
{{- if eq $part "node" }}{{ $read = concat $read (list $.Values.secrets.apiKey ($.Files.Get "files/node.sh")) }}{{ end -}}
labels:
  {{- include "aenv.selector" . | nindent 2 }}
annotations:
  {{- /* So that the pods are replaced when something that they read only at their start changes. */}}
  aenv/checksum: {{ toJson $read | sha256sum | quote }}
  {{- if $.Values.metrics.enabled }}
  prometheus.io/scrape: "true"
  prometheus.io/port: "9464"
  {{- end }}
  {{- with (get $.Values $part).podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "aenv.podSpec" -}}
{{- $ := first . -}}
{{- $part := last . -}}
{{- $own := get $.Values $part -}}
{{- $labels := $own.nodeSelector | default (eq $part "node" | ternary (dict "aenv/node" "true") dict) -}}
automountServiceAccountToken: false
{{- /* A Service called aenv-… would add variables called AENV_…. */}}
enableServiceLinks: false
{{- if ne $part "gateway" }}
serviceAccountName: {{ $.Release.Name }}-store
{{- end }}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") $labels | toYaml | nindent 2 }}
{{- with $own.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* What the pods of gateways and schedulers have in common. */}}
{{- define "aenv.replicaSpec" -}}
{{ include "aenv.podSpec" . }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  fsGroup: 65534
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "aenv.selector" . | nindent 8 }}
{{- end }}

{{- define "aenv.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "aenv.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "aenv.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "aenv.selector" . | nindent 6 }}
{{- end }}
