"""Builds the reference from the docstrings: `sphinx-build -W docs/reference build/reference`."""

project = "deepselect_cupy"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
