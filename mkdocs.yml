site_name: Evolve
site_dir: build/site
use_directory_urls: false  # So that the built site also opens from disk.

theme:
  name: readthedocs
  highlightjs: false

exclude_docs: |
  /scripts/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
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
            allow_inspection: false  # Read the source, and import nothing.
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/faster-function.md
      - tutorials/heuristic.md
  - How-to guides:
      - how-to/write-a-script.md
      - how-to/command.md
      - how-to/checks.md
      - how-to/optimize.md
      - how-to/other-tools.md
      - how-to/design.md
      - how-to/models.md
      - how-to/teams.md
      - how-to/agents.md
      - how-to/budgets.md
      - how-to/watching.md
      - how-to/search.md
      - how-to/solutions.md
      - how-to/plans.md
      - how-to/regressions.md
      - how-to/github.md
      - how-to/modal.md
      - how-to/clusters.md
      - how-to/service.md
      - how-to/operations.md
      - how-to/databases.md
      - how-to/extending.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/api.md
      - reference/result.md
      - reference/account.md
      - reference/rest-api.md
      - reference/search.md
      - reference/requests.md
      - reference/spending.md
      - reference/separation.md
      - reference/verdict.md
      - reference/optimize.md
      - reference/plans.md
      - reference/teams.md
      - reference/github.md
      - reference/modal.md
      - reference/sandbox.md
      - reference/limits.md
      - reference/stored-format.md
  - Background:
      - how-it-works.md
      - trust.md
      - benchmarks.md
      - glossary.md
