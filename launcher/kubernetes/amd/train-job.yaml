# Two nodes of eight AMD GPUs that check each other, and only then start torchrun.
# Set the image to one that has your program and preflight. To scale, change the three numbers marked "nodes".
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # gives each pod a name, such as train-0.train
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2 # nodes
  parallelism: 2 # nodes
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: train
          image: registry.example.com/train:latest
          command: [preflight, run, --, torchrun, train.py]
          env:
            # torchrun reads its options from PET_*, and so does preflight.
            - name: PET_NNODES
              value: "2" # nodes
            - name: PET_NPROC_PER_NODE
              value: "8"
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: PET_MASTER_ADDR
              value: train-0.train
            - name: PET_MASTER_PORT
              value: "29500"
            # So that only this job's pods can join its check:
            # kubectl create secret generic train-preflight --from-literal token="$(openssl rand -hex 16)"
            - name: PREFLIGHT_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train-preflight
                  key: token
                  optional: true
          resources:
            limits:
              amd.com/gpu: 8 # partitions, where the GPUs are partitioned
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
