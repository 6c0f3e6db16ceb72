# A Ray cluster whose nodes can run afield's workers as actors. It needs the KubeRay operator, and
# the Secret afield-token.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: afield-ray
spec:
  rayVersion: 2.56.1
  headGroupSpec:
    # No actor lands on the head, where the coordinator runs.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        enableServiceLinks: false
        securityContext: &user {runAsNonRoot: true, runAsUser: 1000}
        containers:
          - name: ray-head
            # Where you pushed the image of the Dockerfile beside this file.
            image: &image registry.example.com/afield-ray:0.1.0
            env:
              - name: AFIELD_TOKEN
                valueFrom: {secretKeyRef: {name: afield-token, key: token}}
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          enableServiceLinks: false
          securityContext: *user
          containers:
            - name: ray-worker
              image: *image
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
