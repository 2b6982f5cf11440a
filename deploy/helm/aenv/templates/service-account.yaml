apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "aenv.metadata" (list . "store") | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
