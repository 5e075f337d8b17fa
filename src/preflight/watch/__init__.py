"""`run --watch`: staying beside a job.

`supervisor` runs one attempt after another. `process` is the job as our child, and `relay` carries its output.
`lookout` tells a stall from a pause, `policy` decides what follows a failure, and `incidents` records it.
"""
