# Name your image below, write a random token into each of the two files, and run
# `kubectl apply -k .` in this folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [coordinator.yaml, writers.yaml]
images:
  - {name: tiepoint, newName: tiepoint, newTag: latest}
secretGenerator:
  - name: tiepoint
    files: [token, read-only-token]
    # So that training jobs can name it.
    options: {disableNameSuffixHash: true}
