apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  # A server is ready while still empty: only then do the gateways find it and load its releases.
  # This gives them the time, before an upgrade stops an old one.
  minReadySeconds: 120
  progressDeadlineSeconds: 1800 # The image is large.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: aida-triton}
  template:
    metadata:
      labels: {app.kubernetes.io/name: aida-triton}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: aida-triton}
      terminationGracePeriodSeconds: 70 # The pause below, and 25 s for in-flight calls.
      containers:
        - name: triton
          image: aida-triton
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          env:
            - name: AIDA_TRITON_KEY
              valueFrom:
                secretKeyRef: {name: aida-triton, key: key}
            - name: TRITON_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          startupProbe:
            grpc: {port: 8001}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            grpc: {port: 8001}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 8001}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # Cluster DNS may name this pod for another 30 s.
              sleep: {seconds: 35}
          # No CPU limit: OpenVINO starts a thread for each core that it sees, and a quota would
          # stall them all in the middle of a call.
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {memory: 12Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shm # Tensors reach the Python steps through it, and the default 64 MiB runs out.
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
---
# Headless, since a gateway must load and probe a release on each server before it calls that one.
apiVersion: v1
kind: Service
metadata:
  name: triton
spec:
  clusterIP: None
  ipFamilies: [IPv4]
  selector: {app.kubernetes.io/name: aida-triton}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: triton}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior: # Loading releases is itself a burst of work, which must not call up more servers.
    scaleUp: {stabilizationWindowSeconds: 120}
    scaleDown: {stabilizationWindowSeconds: 900}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: aida-triton}
