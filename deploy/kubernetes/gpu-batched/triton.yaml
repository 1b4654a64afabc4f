apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: aida-triton}
  template:
    spec:
      containers:
        - name: triton
          env:
            - {name: AIDA_DEVICE, value: gpu}
          startupProbe: {failureThreshold: 150} # The device check compiles kernels first.
