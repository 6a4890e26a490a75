"""Sphinx settings. The build needs no network."""

import re

import bpext

project = "bpext"
release = bpext.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3

default_role = "code"  # The docstrings put code between single backticks.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
add_module_names = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"bpext {release}"
html_static_path = ["_static"]
html_css_files = ["tables.css"]
html_show_copyright = False


def escape_maths(app, what, name, obj, options, lines):
    """Docstrings write shapes as [N, *P] and norms as |g|, which would be read as markup."""
    lines[:] = [re.sub(r"((?<=\[)\*|(?<=, )\*|\|)(?=\w)", r"\\\1", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", escape_maths)
