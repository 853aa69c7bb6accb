# An example of a training pod whose last snapshot outlives the trainer's container. It is not part of
# the kustomization: put in your own image and command, and give the Checkpointer rescue=True and
# stop_on=[signal.SIGTERM]. Sidecars need Kubernetes 1.29.
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  template:
    spec:
      # The trainer is then started again in the same pod, beside the same keeper.
      restartPolicy: OnFailure
      enableServiceLinks: false
      # For the trainer to save and stop, and then for the keeper to finish a rescue.
      terminationGracePeriodSeconds: 180
      # The keeper serves only ranks of its own user.
      securityContext: {runAsUser: 1000, runAsNonRoot: true}
      initContainers:
        # A sidecar starts before the trainer, and is stopped only after it.
        - name: keeper
          image: tiepoint
          restartPolicy: Always
          args: ["--keeper=@tiepoint", "--drain=120"]
      containers:
        - name: trainer
          image: your-trainer
          command: [torchrun, --standalone, --nproc-per-node=gpu, train.py]
          env:
            - {name: TIEPOINT_KEEPER, value: "@tiepoint"}
            - {name: TIEPOINT_TARGET, value: "grpc://tiepoint:7461/my-run"}
            - name: TIEPOINT_TOKEN
              valueFrom:
                secretKeyRef: {name: tiepoint, key: token}
          resources:
            # The two snapshots count towards this container's memory.
            limits: {memory: 256Gi}
