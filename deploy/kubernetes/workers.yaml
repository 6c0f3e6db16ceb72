apiVersion: apps/v1
kind: Deployment
metadata:
  name: afield-worker
spec:
  replicas: 2
  selector:
    matchLabels: &worker {app.kubernetes.io/name: afield, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: *worker
    spec:
      automountServiceAccountToken: false
      # Service links would add AFIELD_* variables of their own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: afield
          args: [worker, --listen, "0.0.0.0:7410"]
          env:
            # The probes take it from here too.
            - {name: AFIELD_TOKEN_FILE, value: /etc/afield/token}
            - {name: AFIELD_COORDINATOR, value: "afield-coordinator:7410"}
            - name: AFIELD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: AFIELD_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # A pod sees all of its node's cores, whatever its limit.
            - name: AFIELD_THREADS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
          ports:
            - {name: grpc, containerPort: 7410}
          # gRPC probes speak no TLS. Each of these starts Python, and waits 4 s for an answer.
          startupProbe:
            exec: &alive {command: [afield, health, --alive]}
            timeoutSeconds: 15
            periodSeconds: 3
            failureThreshold: 40
          readinessProbe:
            exec: {command: [afield, health]}
            timeoutSeconds: 15
            periodSeconds: 15
          # Not readiness: a worker keeps its tensors while the coordinator is away.
          livenessProbe:
            exec: *alive
            timeoutSeconds: 15
            periodSeconds: 20
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/afield, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: token
          secret: {secretName: afield-token, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
