apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  replicas: 2
  strategy: # An extra pod would wait for a spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: aida-triton}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: triton
          image: aida-triton-gpu
          resources:
            limits: {nvidia.com/gpu: "1"}
