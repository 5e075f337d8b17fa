# The gate for nodes with AMD GPUs. Apply ../gate.yaml too, which has its account and its settings.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: preflight-gate-amd
  namespace: preflight
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: preflight-gate-amd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: preflight-gate-amd
    spec:
      serviceAccountName: preflight-gate
      priorityClassName: system-node-critical
      nodeSelector:
        feature.node.kubernetes.io/amd-gpu: "true" # from AMD's GPU Operator; without it, label the nodes
      tolerations:
        - operator: Exists # it has to run on the nodes that it has tainted
      hostNetwork: true # a RoCE port shows its GIDs only there
      containers:
        - name: gate
          image: registry.example.com/preflight-rocm:0.2.0
          command: [preflight, gate, kubernetes, --every, "60"]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: XDG_CACHE_HOME
              value: /tmp/cache
          terminationMessagePath: /tmp/termination-log # and not in the host's /dev
          securityContext:
            privileged: true # for every GPU, without the amd.com/gpu request that would take them from the jobs
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 50m
              memory: 256Mi # no limit: the all-reduce takes gigabytes for a few seconds
          volumeMounts:
            - { name: settings, mountPath: /etc/preflight, readOnly: true }
            - { name: state, mountPath: /var/lib/preflight }
            - { name: tmp, mountPath: /tmp }
            - { name: dev, mountPath: /dev } # the pod's own would lack the GPUs of a driver that is loaded later
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: settings
          configMap:
            name: preflight-gate
        - name: state
          hostPath:
            path: /var/lib/preflight
            type: DirectoryOrCreate
        - name: dev
          hostPath:
            path: /dev
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
