# One site as a Kubernetes Job with one pod. Set the image, the store and the site's name, and:
#
#   kubectl create secret generic hsgd-run-7 --from-env-file=secrets.env
#   kubectl apply -f kubernetes_site.yaml
#
# secrets.env has three lines: AWS_ACCESS_KEY_ID=..., AWS_SECRET_ACCESS_KEY=... and HSGD_KEY=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hsgd-run-7-lima
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hsgd-run-7-lima
spec:
  # The Job is complete once the script exits with 0. Until then, a failed pod is replaced so often.
  backoffLimit: 20
  # Pre-emption and a drained node do not count as failures.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  # The old pod must be gone first, since a live site's name is refused.
  podReplacementPolicy: Failed
  template:
    spec:
      restartPolicy: Never
      # SIGKILL comes so long after SIGTERM. Keep it a little over --shutdown-timeout.
      terminationGracePeriodSeconds: 180
      automountServiceAccountToken: false
      containers:
        - name: site
          # An image with hsgd[sites], and the script in its working directory.
          image: registry.example.com/hsgd-site:1
          # torchrun is PID 1, and passes SIGTERM on. A shell in its place would not, without exec.
          command:
            - torchrun
            - --standalone
            - --local-addr=127.0.0.1
            - --nproc-per-node=gpu
            - --shutdown-timeout=170
          args: [cluster_site.py, s3://bucket/run-7, lima, /checkpoints/run-7]
          env:
            - name: AWS_REGION
              value: us-east-1
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef: {name: hsgd-run-7, key: AWS_ACCESS_KEY_ID}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef: {name: hsgd-run-7, key: AWS_SECRET_ACCESS_KEY}
            # Leave this one out for a run that has no key.
            - name: HSGD_KEY
              valueFrom:
                secretKeyRef: {name: hsgd-run-7, key: HSGD_KEY}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: hsgd-run-7-lima}
        # A container's own 64 MB are too few for a DataLoader's workers.
        - name: shared-memory
          emptyDir: {medium: Memory}
