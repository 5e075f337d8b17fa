# Lets AMD's device plugin onto the nodes that preflight has tainted, so that they offer their GPUs once they pass:
#     kubectl patch --namespace kube-system daemonset amdgpu-device-plugin-daemonset --patch-file device-plugin-patch.yaml
# A patch replaces the whole list, so this repeats the plugin's own toleration. Add any that you have set.
spec:
  template:
    spec:
      tolerations:
        - { key: CriticalAddonsOnly, operator: Exists }
        - { key: preflight/unchecked, operator: Exists, effect: NoSchedule }
        - { key: preflight/unhealthy, operator: Exists, effect: NoSchedule }
