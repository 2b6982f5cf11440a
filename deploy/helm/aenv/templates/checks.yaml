{{- /* The rules that span several values, for which a schema's messages would not say what to do. */ -}}
{{- with .Values.secrets }}
{{- if and .existingSecret (or .apiKey .clusterSecret) }}
{{- fail "give secrets.existingSecret, or secrets.apiKey and secrets.clusterSecret, but not both" }}
{{- end }}
{{- end }}
{{- if not (or .Values.secrets.existingSecret (and .Values.secrets.apiKey .Values.secrets.clusterSecret)) }}
{{- fail "give secrets.existingSecret, or both secrets.apiKey and secrets.clusterSecret" }}
{{- end }}
{{- if and .Values.store.existingSecret .Values.store.accessKeyId }}
{{- fail "give store.existingSecret, or store.accessKeyId and store.secretAccessKey, but not both" }}
{{- end }}
{{- range .Values.etcd.urls }}
{{- if ne (hasPrefix "https://" .) (not (empty $.Values.etcd.caSecret)) }}
{{- fail (printf "etcd.urls has %q, which must be https with etcd.caSecret, and http without" .) }}
{{- end }}
{{- end }}
{{- if and .Values.etcd.clientSecret (not .Values.etcd.caSecret) }}
{{- fail "etcd.clientSecret needs etcd.caSecret" }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name) }}
{{- fail "the release's name starts those of Services, so it must begin with a letter and have no dot" }}
{{- end }}
