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
          args: [coordinator, --listen, "0.0.0.0:7410", --token-file, /etc/afield/token]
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
