# This is too short for a token, so a daemon refuses to start with it. Make the Secret with
# `kubectl create secret`, as docs/guide-daemons.md shows, or have your secret manager fill this in.
apiVersion: v1
kind: Secret
metadata:
  name: afield-token
stringData:
  token: change-me
