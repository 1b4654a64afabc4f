# What differs from site to site. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aida
resources:
  - base
components: [] # Any of: kafka, gpu, gpu-batched
images:
  - {name: aida-gateway, newName: registry.example.org/aida-gateway, newTag: 0.3.0}
  - {name: aida-triton, newName: registry.example.org/aida-triton, newTag: 0.3.0}
  - {name: aida-triton-gpu, newName: registry.example.org/aida-triton-gpu, newTag: 0.3.0}
configMapGenerator:
  # Gateways and feeds share these, since they must read identifiers and times alike.
  - name: aida-settings
    literals:
      - AIDA_DEFAULT_ISSUER=local
      - AIDA_TIMEZONE=UTC
