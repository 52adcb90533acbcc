# The tools are those of the active environment, so they agree with `make lint`.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: ruff check --fix --force-exclude, language: system, types_or: [python, jupyter]}
      - {id: ruff-format, name: ruff format, entry: ruff format --force-exclude, language: system, types_or: [python, jupyter]}
      - {id: mypy, name: mypy, entry: mypy, language: system, types: [python], pass_filenames: false}
