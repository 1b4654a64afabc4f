apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: triton.yaml
  # Processor use says nothing of how busy a GPU is.
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: triton}
