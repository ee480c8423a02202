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
  - Home: index.md
  - Getting started: [tutorial.md, installation.md, glossary.md]
  - Writing jobs: [tasks.md, functions.md, requirements.md, builders.md, frameworks.md, trainers.md, checkpoints.md, resizing.md, elastic-loop.md, pools.md, pool-data.md, migrating.md]
  - Backends: [local.md, kubernetes.md, manifests.md, controllers.md, ray.md, ray-on-kubernetes.md, azureml.md]
  - Operations: [failures.md, failover.md, healing.md, time.md, ui.md, integrations.md, cli.md, security.md, troubleshooting.md]
  - Reference:
      - reference/operators.md
      - reference/job-options.md
      - reference/connections.md
      - reference/configuration.md
      - reference/environment.md
      - reference/runtime.md
      - reference/outputs.md
      - reference/cli.md
      - reference/api.md
  - About the project: [tested.md, benchmarks.md, architecture.md, extending.md]
