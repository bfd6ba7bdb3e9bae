# `nox -s docs` builds this. Paths are relative to the repository's root; see docs/site_layout.py.
site_name: arraycheck
site_description: Find NaN, Inf and overflow in any array, and the line that made them
site_dir: build/site
use_directory_urls: false  # so that the site can be read from disk, with no server
hooks: [docs/site_layout.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, src]

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - How-to guides:
      - docs/how-to/nan-loss.md
      - docs/how-to/simulation.md
      - docs/how-to/float16.md
      - docs/how-to/bad-checkpoint.md
      - docs/how-to/long-jobs.md
      - docs/how-to/test-every-backend.md
  - Reference:
      - docs/api.md
      - docs/measuring.md
      - docs/reporting.md
      - docs/monitor.md
      - docs/tracing.md
      - docs/statements.md
      - docs/reasons.md
      - docs/watch.md
      - docs/accuracy.md
      - docs/run.md
      - docs/scan.md
      - docs/compare.md
      - docs/compiled.md
      - docs/testing.md
      - docs/formats.md
      - docs/libraries.md
      - docs/gpu.md
      - docs/platforms.md
      - docs/speed.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/development.md
      - backends/README.md
      - tests/promises/README.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - autorefs:
      link_titles: false  # they would show the internal module of each name
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # the source is parsed and not imported, so nothing is built
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false
