"""Sphinx's settings. The build needs no network and no OpenCL driver."""

import aclasync

project = "aclasync"
release = aclasync.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "py:obj"
myst_heading_anchors = 3

autodoc_member_order = "groupwise"
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"
add_module_names = False

html_theme = "furo"
html_title = f"aclasync {release}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]
exclude_patterns = ["figures"]  # benchmark output, which performance.md includes
