{{- $own := .Values.gateway -}}
{{- $host := printf "*.%s" (splitList ":" .Values.domain | first) -}}
{{- if $own.publicService.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "aenv.metadata" (list . "public") | nindent 2 }}
  {{- with $own.publicService.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $own.publicService.type }}
  selector:
    {{- include "aenv.selector" (list . "gateway") | nindent 4 }}
  ports:
    {{- if $own.tlsSecret }}
    - {name: https, port: 443, targetPort: https}
    {{- else }}
    - {name: http, port: 80, targetPort: http}
    {{- end }}
{{- end }}
{{- if $own.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "aenv.metadata" (list . "gateway") | nindent 2 }}
  {{- with $own.ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $own.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $own.ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    # Both api.DOMAIN and PORT-ID.DOMAIN.
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ .Release.Name }}-gateway
                port: {name: http}
{{- end }}
