# Zensical's config. `make docs` gathers the pages in build/docs, and builds the site from there.
site_name: launcher
docs_dir: build/docs
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a disk
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

nav:
  - Home: index.md
  - Start:
      - start/install.md
      - start/first-run.md
      - start/concepts.md
  - Tasks:
      - tasks/classify.md
      - tasks/imagenet.md
      - tasks/segment.md
      - tasks/nuclei.md
      - tasks/detect.md
      - tasks/instances.md
      - tasks/pose.md
      - tasks/tokenizers.md
      - tasks/diffusion.md
      - tasks/vae.md
      - tasks/embeddings.md
  - Guides:
      - guides/data.md
      - guides/weights.md
      - guides/recipes.md
      - guides/resume.md
      - guides/debug.md
      - guides/watch.md
      - guides/search.md
      - guides/predict-and-export.md
      - guides/gpus.md
      - guides/clusters.md
      - guides/buckets.md
      - guides/troubleshooting.md
  - Extend:
      - extend/custom-model.md
      - extend/tensorpack.md
      - extend/keras.md
      - extend/custom-data.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/python-api.md
      - reference/formats.md
      - reference/loading.md
      - reference/models.md
      - reference/training.md
      - reference/metrics.md
      - reference/outputs.md
      - reference/run-folder.md
      - reference/events.md
      - reference/machines.md
      - reference/custom-models.md
      - reference/environment.md
  - Project:
      - project/results.md
      - project/benchmarks.md
      - project/limits.md
      - project/architecture.md
      - project/contributing.md
      - CHANGELOG.md
