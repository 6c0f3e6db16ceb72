# There is no default token: a daemon refuses to start with this empty one. Make the Secret with
# `kubectl create secret`, as docs/guide-daemons.md shows, or have your secret manager fill this in.
apiVersion: v1
kind: Secret
metadata:
  name: afield-token
stringData:
  token: ""
