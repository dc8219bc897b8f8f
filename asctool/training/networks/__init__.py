"""Network definitions: one module per architecture family.

The names of the attributes that contain parameters, buffers or submodules are serialized in checkpoints and model
files. Do not rename them.
"""
