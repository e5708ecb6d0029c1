"""The adapters for torchvision.

`ops` replaces its Python functions. Whatever those pass on, and every scripted, traced or exported graph,
reaches its dispatcher `kernels`, which are overridden too. `detection` is a layer above that can be left off.
"""
