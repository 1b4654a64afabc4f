# It listens on no port, so it has no probe. `aida feed list` shows its lag.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kafka-feed
spec:
  replicas: 2 # More than the topics have partitions would stand idle.
  selector:
    matchLabels: {app.kubernetes.io/name: aida-kafka-feed}
  template:
    metadata:
      labels: {app.kubernetes.io/name: aida-kafka-feed}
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
            matchLabels: {app.kubernetes.io/name: aida-kafka-feed}
      terminationGracePeriodSeconds: 60
      containers:
        - name: feed
          image: aida-gateway
          args:
            - feed
            - kafka
            - --config=/etc/aida/kafka/consumer.properties
            - --topic=ehr.fhir
            - --topic=ehr.hl7
          envFrom:
            - configMapRef: {name: aida-settings}
          env:
            - name: AIDA_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: aida-database, key: url}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: database, mountPath: /etc/aida/database, readOnly: true}
            - {name: kafka, mountPath: /etc/aida/kafka, readOnly: true}
      volumes:
        - name: database
          secret: {secretName: aida-database, defaultMode: 288} # 0440
        - name: kafka
          secret: {secretName: aida-kafka, defaultMode: 288}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kafka-feed
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: aida-kafka-feed}
