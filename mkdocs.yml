site_name: seg-uncertainty
hooks: [tools/docs/site_pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false # it would be fetched from Google
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [site.css]
use_directory_urls: false # so that it opens from disk; only its search needs `mkdocs serve`
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # GitHub's anchors

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  /licence.md
  /demo-data.md

nav:
  - Home: index.md
  - tutorial.md
  - Walk-throughs:
      - borrowed-network.md
      - nnunet.md
      - land-cover.md
      - counting.md
  - Your field:
      - photos.md
      - scans.md
      - rasters.md
      - slides.md
  - What goes in:
      - own-model.md
      - saved-outputs.md
      - data.md
      - annotations.md
      - multilabel.md
      - training.md
  - Finding errors:
      - methods.md
      - calibration.md
      - second-opinion.md
      - estimates.md
      - spot-checks.md
      - objects.md
      - audit.md
  - Acting on them:
      - report.md
      - adapt.md
      - select.md
      - compare.md
  - At scale:
      - large-inputs.md
      - distill.md
      - export.md
  - Figures:
      - scoreboard.md
      - results.md
      - other-fields.md
      - performance.md
  - Reference:
      - glossary.md
      - commands.md
      - flags.md
      - python.md
      - api.md
      - outputs.md
      - formats.md
  - The project:
      - changelog.md
      - architecture.md
      - contributing.md
