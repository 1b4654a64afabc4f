apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed-by-default
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
# From anywhere: both ports speak TLS and identify their callers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: aida-gateway}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}, {port: 8443}]
---
# Triton applies no threshold and keeps no log, so only gateways may call it. It may call nobody.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: aida-triton}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: aida-gateway}
      ports: [{port: 8001}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 8002}]
