{{- if or .Values.secrets.apiKey .Values.store.accessKeyId }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "aenv.metadata" (list . "secrets") | nindent 2 }}
data:
  {{- with .Values.secrets.apiKey }}
  AENV_API_KEY: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.secrets.clusterSecret }}
  AENV_CLUSTER_SECRET: {{ b64enc . | quote }}
  {{- end }}
  {{- if .Values.store.accessKeyId }}
  AWS_ACCESS_KEY_ID: {{ b64enc .Values.store.accessKeyId | quote }}
  AWS_SECRET_ACCESS_KEY: {{ b64enc .Values.store.secretAccessKey | quote }}
  {{- end }}
{{- end }}
