"""The studies of "HetPipe" (Park et al., 2020). protocol.toml has what was fixed beforehand."""
