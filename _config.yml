title: Randomized Structured Prediction
author: the spenlib authors
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [.venv, _build, _runs, .pytest_cache, "notebooks/*.py"]
bibtex_bibfiles: [book/references.bib]

execute:
  execute_notebooks: "off"

parse:
  myst_enable_extensions: [colon_fence, dollarmath]

sphinx:
  extra_extensions: [sphinx.ext.autodoc, sphinx.ext.napoleon, sphinx.ext.viewcode, sphinx-mathjax-offline]
  config:
    autodoc_member_order: bysource
    autodoc_typehints: none
    bibtex_reference_style: author_year
    html_css_files: [book.css]
    html_js_files: [book.js, download.js]
    html_static_path: [book/static]
    html_theme_options:
      navbar_persistent: []
      use_download_button: true
    myst_heading_anchors: 2
    nb_merge_streams: true
    nb_output_stderr: remove
    strip_signature_backslash: true
    napoleon_use_ivar: true
