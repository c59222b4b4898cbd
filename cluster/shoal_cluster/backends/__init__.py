"""The code that runs a model inside an instance. It does not depend on Ray.

Each backend is a folder whose `__init__.py` holds its `REGISTRATION`. The controller imports those files, so they
must not import a model framework.
"""
