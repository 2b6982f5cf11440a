apiVersion: v2
name: aenv
description: Firecracker sandboxes behind the E2B API
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
