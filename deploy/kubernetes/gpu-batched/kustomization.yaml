# Batched serving in PyTorch: see docs/gpu.md. List it after the gpu component.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: triton.yaml
configMapGenerator:
  - name: aida-settings
    behavior: merge
    literals:
      - AIDA_TRITON_SLOTS=64 # So that batches can fill.
