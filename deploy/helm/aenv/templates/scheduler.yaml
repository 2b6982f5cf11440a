{{- $part := list . "scheduler" -}}
{{- $own := .Values.scheduler -}}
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
        - name: scheduler
          {{- include "aenv.image" . | nindent 10 }}
          command: [aenv-scheduler]
          env:
            - {name: AENV_SCHEDULER_ADDR, value: "0.0.0.0:9090"}
            - {name: AENV_GIVE_UP_AFTER, value: {{ quote $own.giveUpAfter }}}
            {{- include "aenv.clusterEnv" . | nindent 12 }}
            {{- include "aenv.telemetryEnv" (list . "AENV_SCHEDULER_METRICS_ADDR") | nindent 12 }}
            {{- include "aenv.storeEnv" . | nindent 12 }}
            {{- with $own.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: scheduler, containerPort: 9090}
            {{- if .Values.metrics.enabled }}
            - {name: metrics, containerPort: 9464}
            {{- end }}
          readinessProbe:
            tcpSocket: {port: scheduler}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: scheduler}
            failureThreshold: 6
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
  # Its name must stand for every scheduler's address, since nodes report to them all.
  clusterIP: None
  selector:
    {{- include "aenv.selector" $part | nindent 4 }}
  ports:
    - {name: scheduler, port: 9090, targetPort: scheduler}
---
{{ include "aenv.disruptionBudget" $part }}
