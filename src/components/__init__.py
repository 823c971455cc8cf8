"""ONNX emitters, each beside the small spec that describes it. They know geometry, never a model family.

Only `graph`, `initializer` and `portable` import the ONNX libraries, which are slow to load. The others work through
the `Graph` that they are handed, so a config can be parsed into specs, and refused, without paying for that import.
"""
