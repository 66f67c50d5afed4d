"""Starting processes for ranks, connecting them and watching them.

`workers` has the one pool of processes. `ranks` runs a command's job on it, and `gradloom doctor` and
`gradloom.testing.RankPool` use it for many jobs in turn. `rendezvous` connects ranks, whoever started them.
"""
