"""Pipeline parallelism: each stage holds some of the blocks, and the micro-batches pass through the stages.

`stages` says where each module is, and `schedules` in what order each stage works. Both are pure. `runner` follows a
schedule. For each forward it runs the user's own loss function, of which `chunk` lets only this stage's part compute.
`links` moves what crosses between stages.
"""
