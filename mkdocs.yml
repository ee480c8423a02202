site_name: airflow-provider-distjob
site_dir: build/site
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            # An operator's docstring also describes the arguments of its base class.
            docstring_options: {warnings: false}
            inherited_members: true
            show_root_heading: true
            show_bases: false
            show_source: false
nav:
  - index.md
  - Writing jobs: [tasks.md, functions.md, builders.md, frameworks.md, resizing.md, pools.md, migrating.md]
  - Backends: [local.md, kubernetes.md, controllers.md, ray.md, azureml.md]
  - Running them: [failures.md, ui.md, cli.md, configuration.md, security.md]
  - Reference: [api.md, benchmarks.md, architecture.md]
