apiVersion: v1
kind: Service
metadata:
  name: afield-coordinator
spec:
  selector: {app.kubernetes.io/name: afield, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 7410, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: afield-coordinator
spec:
  # Two coordinators would be two clusters. A new one learns its state from workers and clients.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &coordinator {app.kubernetes.io/name: afield, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: *coordinator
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
        - name: coordinator
          image: afield
          args: [coordinator, --listen, "0.0.0.0:7410"]
          env:
            # The probes take it from here too.
            - {name: AFIELD_TOKEN_FILE, value: /etc/afield/token}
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
          livenessProbe:
            exec: *alive
            timeoutSeconds: 15
            periodSeconds: 20
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {cpu: "2", memory: 2Gi}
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
