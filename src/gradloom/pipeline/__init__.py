"""Pipeline parallelism: each stage holds some of the blocks, and the micro-batches pass through the stages.

- `stages` says where each module is, and `schedules` in what order each stage works. Both are pure.
- `runner` follows a schedule, and `links` sends what crosses between stages.
- For each forward the runner calls the user's own loss function. The `gates` on the modules hand each call to `chunk`,
  which lets only this stage's part compute, and ends with a `handover` to the next chunk. Whatever only another stage
  has is a remote tensor (`RemoteTensor`), which has a shape and no values.
- `escapes`, `hooks`, `attributes` and `inputs` check that nothing passes between stages in any other way.
"""
