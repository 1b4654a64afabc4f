apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: aida-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: aida-gateway}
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
            matchLabels: {app.kubernetes.io/name: aida-gateway}
      terminationGracePeriodSeconds: 40 # The pause below, and 25 s of draining.
      initContainers:
        # Here no probe can cut a long migration short. A lock lets replicas run it at once.
        - name: migrate
          image: aida-gateway
          args: [migrate]
          env:
            - name: AIDA_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: aida-database, key: url}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: database, mountPath: /etc/aida/database, readOnly: true}
      containers:
        - name: gateway
          image: aida-gateway
          args: [serve, --listen, "0.0.0.0:50051", --http, "0.0.0.0:8443"]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: https, containerPort: 8443}
          envFrom:
            - configMapRef: {name: aida-settings}
          env:
            - {name: AIDA_ACCESS, value: /etc/aida/access/access.toml}
            - {name: AIDA_TRITON_URL, value: "dns:///triton:8001"}
            - name: AIDA_TRITON_KEY
              valueFrom:
                secretKeyRef: {name: aida-triton, key: key}
            - name: AIDA_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: aida-database, key: url}
          # Not gRPC probes: the kubelet has no client certificate for that port.
          startupProbe: # It answers once Triton has loaded the live releases.
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe: # Patient, since a probe waits its turn behind other HTTP calls.
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # New connections arrive until every node has dropped the endpoint.
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: access, mountPath: /etc/aida/access, readOnly: true}
            - {name: database, mountPath: /etc/aida/database, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: access
          secret: {secretName: aida-access, defaultMode: 288} # 0440
        - name: database
          secret: {secretName: aida-database, defaultMode: 288}
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: tmp
          emptyDir: {sizeLimit: 17Gi} # An uploaded release, of up to 16 GiB, waits here.
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app.kubernetes.io/name: aida-gateway}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: tls}
    - {name: https, port: 8443, targetPort: https, appProtocol: tls}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gateway}
  minReplicas: 2
  maxReplicas: 4
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: aida-gateway}
