# The model repository. Gateways write it and Triton reads it. It must keep symbolic links.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
