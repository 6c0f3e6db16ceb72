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
          args: [worker, --listen, "0.0.0.0:7410", --token-file, /etc/afield/token]
          env:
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
          startupProbe:
            grpc: {port: 7410}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 7410, service: ready}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 7410}
            timeoutSeconds: 10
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
