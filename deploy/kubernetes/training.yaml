# A training job that goes on after a deleted pod, an eviction or a killed rank. Put in your image,
# with Tiepoint's wheel in it, and your script, and run `kubectl apply -f training.yaml`. The script
# gives its Checkpointer the target in TIEPOINT_TARGET and rescue=True, and loops with ckpt.steps.
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  # The next pod starts only once the last has saved and ended.
  podReplacementPolicy: Failed
  # Failures that match no rule, such as a killed rank, count towards this.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # The last step was saved after a notice.
      - {action: Ignore, onExitCodes: {containerName: trainer, operator: In, values: [75]}}
      # An eviction, a preemption or a lost node, however the pod then ended.
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      # The command cannot start.
      - {action: FailJob, onExitCodes: {containerName: trainer, operator: In, values: [127]}}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # Its variables would be called TIEPOINT_*.
      enableServiceLinks: false
      # The first half is for two steps, and the second for a save.
      terminationGracePeriodSeconds: 180
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: your-trainer
          # If a step takes too long for a save to follow it, the last snapshot is committed.
          command: [tiepoint, run, --rescue-after=90]
          args: [torchrun, --standalone, --nproc-per-node=gpu, train.py]
          env:
            - {name: TIEPOINT_TARGET, value: "grpc://tiepoint:7461/my-run"}
            - name: TIEPOINT_TOKEN
              valueFrom:
                secretKeyRef: {name: tiepoint, key: token}
          resources:
            # The two snapshots and /dev/shm count towards the memory.
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # Loader workers and NCCL need more than a container's usual 64 MB.
        - name: shm
          emptyDir: {medium: Memory}
