apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# secret.yaml is left out, so that applying this never overwrites the token.
resources: [coordinator.yaml, workers.yaml]
images:
  # Where you pushed the image of docker/Dockerfile.
  - {name: afield, newName: registry.example.com/afield, newTag: 0.1.0}
