# Install with: python scripts/dev.py run pre-commit install
# The hooks use the project's environment, so their versions are those in pyproject.toml.
minimum_pre_commit_version: "4.7"
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: python scripts/dev.py run ruff check --fix --force-exclude
        language: unsupported
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: python scripts/dev.py run ruff format --force-exclude
        language: unsupported
        types_or: [python, pyi, markdown]
        require_serial: true
      - id: mypy
        name: mypy
        entry: python scripts/dev.py run mypy
        language: unsupported
        files: ^(malus/.*\.pyi?|pyproject\.toml)$
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: python scripts/dev.py run lint-imports
        language: unsupported
        files: ^(malus/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: merge-conflict
        name: merge conflict markers
        entry: '^(<{7}|>{7}) '
        language: pygrep
        types: [text]
