"""The recipes that ship with the package. Each YAML file opens with a comment that sums it up."""

from importlib import resources

from lit_tasks.errors import UserError, suggestion


def names() -> list[str]:
    files = resources.files(__name__).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def text(name: str) -> str:
    if name not in names():
        raise UserError(f"There is no recipe '{name}'.{suggestion(name, names())} `lightning recipes` lists them.")
    return (resources.files(__name__) / f"{name}.yaml").read_text(encoding="utf-8")


def summary(name: str) -> str:
    return text(name).splitlines()[0].removeprefix("# ")
