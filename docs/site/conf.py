"""The settings of `make docs`.

The sources are the whole repository, so a relative link means the same here as on GitHub.
"""

import re
import shutil
from pathlib import Path

from sphinx.util.logging import get_node_location

import dask_rff

project, release = "dask-rff", dask_rff.__version__
extensions = ["myst_parser", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["*.md", "docs/**.md", "docs/**.rst", "deploy/README.md"]
exclude_patterns = [".*", "build", "docs/site/templates"]
templates_path = [str(Path(__file__).parent / "templates")]

myst_heading_anchors = 4
default_role = "literal"
# Dashes only: the docstrings hold mathematics, in which a prime is no apostrophe.
smartquotes_action = "D"

autodoc_typehints = "none"
# Some file systems do not tell these two apart.
autosummary_filename_map = {"dask_rff.gram": "dask_rff.gram-function"}
napoleon_google_docstring = False
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = html_copy_source = False

CONTENTS = """
```{include} docs/site/contents.txt
```
"""


def add_contents(app, name, source):
    """GitHub would show a table of contents as code, so the README gets its own only here."""
    if name == root_doc:
        source[0] += CONTENTS


def unlink_scikit_learn(app, env, node, text):
    """Inherited docstrings point into scikit-learn's manual, which the build does not fetch."""
    return text if "docstring of sklearn." in (get_node_location(node) or "") else None


def join_names(app, what, name, obj, options, lines):
    """Parameters that share a description may fill several lines, where napoleon expects one."""
    lines[:] = re.sub(r"(?m)^((?:\w+, )*\w+,)\n(?=\w)", r"\1 ", "\n".join(lines)).split("\n")


def add_index(app, error):
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_contents)
    app.connect("missing-reference", unlink_scikit_learn)
    app.connect("autodoc-process-docstring", join_names, priority=100)
    app.connect("build-finished", add_index)
