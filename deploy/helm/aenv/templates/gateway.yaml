{{- $part := list . "gateway" -}}
{{- $own := .Values.gateway -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
spec:
  replicas: {{ int $own.replicas }}
  selector:
    matchLabels:
      {{- include "aenv.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "aenv.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "aenv.replicaSpec" $part | nindent 6 }}
      containers:
        - name: gateway
          {{- include "aenv.image" . | nindent 10 }}
          command: [aenv-gateway]
          env:
            - {name: AENV_GATEWAY_ADDR, value: "0.0.0.0:8080"}
            {{- if $own.tlsSecret }}
            - {name: AENV_TLS_ADDR, value: "0.0.0.0:8443"}
            - {name: AENV_TLS_CERT, value: /etc/aenv/public-tls/tls.crt}
            - {name: AENV_TLS_KEY, value: /etc/aenv/public-tls/tls.key}
            {{- end }}
            {{- include "aenv.clusterEnv" . | nindent 12 }}
            {{- include "aenv.telemetryEnv" (list . "AENV_GATEWAY_METRICS_ADDR") | nindent 12 }}
            {{- with $own.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            {{- if .Values.metrics.enabled }}
            - {name: metrics, containerPort: 9464}
            {{- end }}
            {{- if $own.tlsSecret }}
            - {name: https, containerPort: 8443}
            {{- end }}
          # It answers 503 until it knows a node, which no restart would mend.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: http}
            failureThreshold: 6
          lifecycle:
            # It ends at once on SIGTERM, so the Services must have dropped it by then.
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            {{- toYaml $own.resources | nindent 12 }}
          {{- include "aenv.unprivileged" . | nindent 10 }}
          {{- with include "aenv.certificateMounts" $part }}
          volumeMounts:
            {{- trim . | nindent 12 }}
          {{- end }}
      {{- with include "aenv.certificateVolumes" $part }}
      volumes:
        {{- trim . | nindent 8 }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
spec:
  selector:
    {{- include "aenv.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
    {{- if $own.tlsSecret }}
    - {name: https, port: 443, targetPort: https}
    {{- end }}
---
{{ include "aenv.disruptionBudget" $part }}
