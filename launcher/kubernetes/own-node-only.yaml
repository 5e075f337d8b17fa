# RBAC can only let the gate patch all of every node. This narrows that to preflight's taints and the status of the
# node that the pod runs on. It needs Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: preflight-gate
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: from-the-gate
      expression: request.userInfo.username == "system:serviceaccount:preflight:preflight-gate"
  validations:
    - message: the gate may change only the node that it runs on
      expression: >-
        object.metadata.name in request.userInfo.extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - message: the gate may change only its own taints
      expression: >-
        object.spec.?taints.orValue([]).filter(each, !each.key.startsWith("preflight/")) ==
        oldObject.spec.?taints.orValue([]).filter(each, !each.key.startsWith("preflight/"))
    - message: the gate may not evict pods
      expression: >-
        object.spec.?taints.orValue([]).all(each,
          each.effect == "NoSchedule" || each in oldObject.spec.?taints.orValue([]))
    - message: the gate may not label, annotate or cordon a node
      expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.spec.?unschedulable == oldObject.spec.?unschedulable
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: preflight-gate
spec:
  policyName: preflight-gate
  validationActions: [Deny]
