site_name: counterprobe
site_description: Find out what a model really uses, and whether the finding survives its control.
# `make docs` copies the pages here in the repository's own layout, so that one link works in both.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: |
  CREDITS.md

theme:
  name: readthedocs
  # It would be fetched from another host by everyone who reads the manual.
  highlightjs: false

markdown_extensions:
  - tables
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            separate_signature: true
            heading_level: 3
            docstring_options:
              warn_missing_types: false

nav:
  - Start: README.md
  - docs/tutorial.md
  - Grounding:
      - docs/grounding.md
      - docs/audit.md
      - docs/grounding-inputs.md
      - docs/several.md
      - docs/models.md
      - docs/servers.md
      - docs/repairs.md
      - docs/look.md
      - docs/mentions.md
  - Codes:
      - docs/codes.md
      - docs/codes-inputs.md
  - Evidence:
      - docs/evidence.md
      - docs/evidence-inputs.md
  - Every study:
      - docs/report.md
      - docs/compare.md
      - docs/statistics.md
      - docs/run-folder.md
      - docs/clusters.md
  - Measurements:
      - docs/calibration.md
      - docs/benchmarks.md
      - docs/codes-benchmarks.md
      - docs/evidence-benchmarks.md
  - Reference:
      - docs/python.md
      - docs/api.md
      - docs/architecture.md
      - CHANGELOG.md
