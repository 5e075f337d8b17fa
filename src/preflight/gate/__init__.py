"""Acting on one node's verdict, with nobody watching.

A round examines the node, enters what it found in the node's ledger, and tells a scheduler or a monitor. Only a
failure that is blamed on the node takes it out of service; whatever else goes wrong changes nothing.
"""
