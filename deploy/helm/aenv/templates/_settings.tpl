{{/* The variables and certificates that more than one part has. */}}

{{/* Takes (list $ "VARIABLE" EXISTING_SECRET). */}}
{{- define "aenv.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ last . | default (printf "%s-secrets" (first .).Release.Name) | quote }}
      key: {{ index . 1 }}
{{- end }}

{{- define "aenv.clusterEnv" -}}
- {name: AENV_ETCD, value: {{ join "," .Values.etcd.urls | quote }}}
- {name: AENV_ETCD_PREFIX, value: {{ quote .Values.etcd.prefix }}}
- {name: AENV_SCHEDULERS, value: "{{ .Release.Name }}-scheduler.{{ .Release.Namespace }}.svc:9090"}
- {name: AENV_LEASE_SECONDS, value: "{{ int .Values.cluster.leaseSeconds }}"}
{{ include "aenv.secretVariable" (list . "AENV_CLUSTER_SECRET" .Values.secrets.existingSecret) }}
{{- if .Values.etcd.caSecret }}
- {name: AENV_ETCD_CA, value: /etc/aenv/etcd-ca/ca.crt}
{{- end }}
{{- if .Values.etcd.clientSecret }}
- {name: AENV_ETCD_CERT, value: /etc/aenv/etcd-client/tls.crt}
- {name: AENV_ETCD_KEY, value: /etc/aenv/etcd-client/tls.key}
{{- end }}
{{- if .Values.cluster.tlsSecret }}
- {name: AENV_CLUSTER_CA, value: /etc/aenv/cluster-tls/ca.crt}
- {name: AENV_CLUSTER_CERT, value: /etc/aenv/cluster-tls/tls.crt}
- {name: AENV_CLUSTER_KEY, value: /etc/aenv/cluster-tls/tls.key}
{{- end }}
{{- end }}

{{/* Takes (list $ "VARIABLE"), the one for this part's metrics. */}}
{{- define "aenv.telemetryEnv" -}}
- {name: AENV_LOG_FORMAT, value: {{ (first .).Values.logFormat }}}
{{- if (first .).Values.metrics.enabled }}
- {name: {{ last . }}, value: "0.0.0.0:9464"}
{{- end }}
{{- end }}

{{- define "aenv.storeEnv" -}}
{{- $store := .Values.store -}}
- {name: AENV_STORE, value: {{ quote $store.url }}}
{{- with $store.endpoint }}
- {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
{{- end }}
{{- with $store.region }}
- {name: AWS_REGION, value: {{ quote . }}}
{{- end }}
{{- if or $store.existingSecret $store.accessKeyId }}
{{ include "aenv.secretVariable" (list . "AWS_ACCESS_KEY_ID" $store.existingSecret) }}
{{ include "aenv.secretVariable" (list . "AWS_SECRET_ACCESS_KEY" $store.existingSecret) }}
{{- end }}
{{- end }}

{{/* A part's Secrets with certificates, by their folders in /etc/aenv. Some are empty. */}}
{{- define "aenv.certificates" -}}
{{- $values := (first .).Values -}}
etcd-ca: {{ quote $values.etcd.caSecret }}
etcd-client: {{ quote $values.etcd.clientSecret }}
cluster-tls: {{ quote $values.cluster.tlsSecret }}
{{- if eq (last .) "gateway" }}
public-tls: {{ quote $values.gateway.tlsSecret }}
{{- end }}
{{- end }}

{{- define "aenv.certificateMounts" -}}
{{- range $name, $secret := include "aenv.certificates" . | fromYaml }}
{{- if $secret }}
- {name: {{ $name }}, mountPath: /etc/aenv/{{ $name }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}

{{- define "aenv.certificateVolumes" -}}
{{- range $name, $secret := include "aenv.certificates" . | fromYaml }}
{{- if $secret }}
- name: {{ $name }}
  secret:
    secretName: {{ quote $secret }}
    defaultMode: 0440
    {{- if eq $name "etcd-ca" }}
    {{- /* An authority's Secret may also hold its key. */}}
    items: [{key: ca.crt, path: ca.crt}]
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
