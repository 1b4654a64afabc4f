apiVersion: v1
kind: Namespace
metadata:
  name: aida
  labels:
    pod-security.kubernetes.io/enforce: restricted
