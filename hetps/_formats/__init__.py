"""The formats of the files that users write and that runs leave.

- `job`: the job file, which says what to train and on which devices.
- `cluster`, `cluster_file`: the cluster file, which describes devices, hosts and links.
- `toml`: what those two share: TOML as typed tables, with helpful errors.
- `references`: the user's functions, which a job names as "module:function".
- `tensorfile`, `trace`: safetensors files, and the timeline in trace.json.
- `roles`: the names of a job's ranks.

A file's `format` key is the version of its layout. Every later hetps must still read it.
"""
