# Checks each GPU node every minute, and keeps new pods off a broken one. Set the image, then: kubectl apply -f gate.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: preflight
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# GKE admits pods of this priority only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: preflight-gate
  namespace: preflight
spec:
  hard:
    pods: "100000" # there is one on each node, and none may be left out
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical] }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: preflight-gate
  namespace: preflight
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: preflight-gate
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, patch] # list, to count the tainted nodes; patch, for the taints
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch] # the condition
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: preflight-gate
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: preflight-gate
subjects:
  - kind: ServiceAccount
    name: preflight-gate
    namespace: preflight
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: preflight-gate
  namespace: preflight
data:
  gate.toml: |
    # profile = "h100-8x-ib"
    dry_run = false
    max_out = "10%"
    passes_to_recover = 3
    # The pod gets every GPU, so one that is missing is the node's fault.
    all_gpus_given = true
    # Only while one of preflight's taints keeps pods away, and the GPUs are idle.
    smoke = "nccl"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: preflight-gate
  namespace: preflight
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: preflight-gate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: preflight-gate
    spec:
      serviceAccountName: preflight-gate
      priorityClassName: system-node-critical
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - operator: Exists # it has to run on the nodes that it has tainted
      runtimeClassName: nvidia # delete this if NVIDIA's runtime is the default and has no such class
      hostNetwork: true # a RoCE port shows its GIDs only there
      containers:
        - name: gate
          image: registry.example.com/preflight:0.2.0
          command: [preflight, gate, kubernetes, --every, "60"]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Every GPU, without the nvidia.com/gpu request that would take them from the jobs.
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            - name: XDG_CACHE_HOME
              value: /tmp/cache
          securityContext:
            privileged: true # for /dev/kmsg, which has the Xids, and /dev/infiniband
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 50m
              memory: 256Mi # no limit: the all-reduce takes gigabytes for a few seconds
          volumeMounts:
            - { name: settings, mountPath: /etc/preflight, readOnly: true }
            - { name: state, mountPath: /var/lib/preflight }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: settings
          configMap:
            name: preflight-gate
        - name: state
          hostPath:
            path: /var/lib/preflight
            type: DirectoryOrCreate
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
