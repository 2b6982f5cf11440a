{{- /* What `setup` and the server have in common. */ -}}
{{- define "aenv.nodeContainer" -}}
{{ include "aenv.image" . }}
env:
  - {name: AENV_HOME, value: {{ quote .Values.node.homePath }}}
  - {name: AENV_ASSETS, value: {{ quote .Values.node.assetsPath }}}
  - {name: AENV_DOMAIN, value: {{ quote .Values.domain }}}
  - {name: AENV_CLUSTER_ADDR, value: "0.0.0.0:8001"}
  - {name: AENV_PEER_ADDR, value: "0.0.0.0:8002"}
  - {name: AENV_NODE_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
  - {name: AENV_ADVERTISE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}}
  - {name: AENV_URL, value: "http://{{ .Release.Name }}-gateway.{{ .Release.Namespace }}.svc"}
  {{- include "aenv.secretVariable" (list . "AENV_API_KEY" .Values.secrets.existingSecret) | nindent 2 }}
  {{- include "aenv.clusterEnv" . | nindent 2 }}
  {{- include "aenv.telemetryEnv" (list . "AENV_METRICS_ADDR") | nindent 2 }}
  {{- include "aenv.storeEnv" . | nindent 2 }}
  {{- range $name, $value := .Values.node.settings }}
  {{- /* Without toJson, a million would become 1e+06. */}}
  - {name: {{ $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
  {{- end }}
  {{- with .Values.node.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
securityContext:
  privileged: true
  runAsUser: 0
resources:
  {{- toYaml .Values.node.resources | nindent 2 }}
# The default would leave a file in the host's /dev.
terminationMessagePath: /run/termination-log
terminationMessagePolicy: FallbackToLogsOnError
# None propagates, so blockd's FUSE mount ends with the container and leaves no dead one on the host.
volumeMounts:
  - {name: home, mountPath: {{ quote .Values.node.homePath }}}
  - {name: assets, mountPath: {{ quote .Values.node.assetsPath }}}
  - {name: dev, mountPath: /dev}
  - {name: run, mountPath: /run/aenv}
  - {name: udev, mountPath: /run/udev}
  - {name: modules, mountPath: /lib/modules, readOnly: true}
  - {name: script, mountPath: /etc/aenv/pod, readOnly: true}
  {{- include "aenv.certificateMounts" (list . "node") | trim | nindent 2 }}
{{- end -}}

{{- $part := list . "node" -}}
{{- $own := .Values.node -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
data:
  node.sh: |
    {{- .Files.Get "files/node.sh" | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "aenv.selector" $part | nindent 6 }}
  minReadySeconds: 15
  updateStrategy:
    type: {{ $own.updateStrategy }}
    {{- if eq $own.updateStrategy "RollingUpdate" }}
    # No surge, since one server at a time uses a home.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $own.maxUnavailable }}}
    {{- end }}
  template:
    metadata:
      {{- include "aenv.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "aenv.podSpec" $part | nindent 6 }}
      {{- with $own.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      # With two minutes for the reset that follows a failed shutdown.
      terminationGracePeriodSeconds: {{ add $own.drainTimeoutSeconds $own.shutdownTimeoutSeconds 120 }}
      initContainers:
        - name: setup
          command: [aenv-server, setup]
          {{- include "aenv.nodeContainer" . | nindent 10 }}
      containers:
        - name: node
          command: [bash, /etc/aenv/pod/node.sh, run]
          {{- include "aenv.nodeContainer" . | nindent 10 }}
          ports:
            - {name: cluster, containerPort: 8001}
            - {name: peer, containerPort: 8002}
            {{- if .Values.metrics.enabled }}
            - {name: metrics, containerPort: 9464}
            {{- end }}
          # There is no liveness probe, since a restart of the container would end every sandbox.
          readinessProbe:
            exec: {command: [bash, /etc/aenv/pod/node.sh, ready]}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                # Kubernetes keeps no output of a hook, so it goes to the container's log.
                command:
                  - bash
                  - -c
                  - exec bash /etc/aenv/pod/node.sh stop {{ int $own.drainTimeoutSeconds }} {{ int $own.shutdownTimeoutSeconds }} &>>/proc/1/fd/2
      volumes:
        - {name: home, hostPath: {path: {{ quote $own.homePath }}, type: DirectoryOrCreate}}
        - {name: assets, hostPath: {path: {{ quote $own.assetsPath }}, type: DirectoryOrCreate}}
        # A container's own /dev would lack the ublk devices that are made after its start.
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        # The numbers from which VMs' user IDs and cgroups follow, which are the whole machine's.
        - {name: run, hostPath: {path: /run/aenv, type: DirectoryOrCreate}}
        # For the rule that keeps the host's udev from reading guests' disks.
        - {name: udev, hostPath: {path: /run/udev, type: DirectoryOrCreate}}
        - {name: modules, hostPath: {path: /lib/modules}}
        - {name: script, configMap: {name: {{ .Release.Name }}-node}}
        {{- include "aenv.certificateVolumes" $part | trim | nindent 8 }}
