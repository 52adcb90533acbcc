"""Reword jsonargparse's errors, which list every type that it tried, as one sentence."""

import inspect
import pydoc
import re

import lightning

from lit_tasks.errors import suggestion

_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "list": "a list such as [a,b]",
}


def reword(message: str, verb: str) -> str:
    option = ".".join(dict.fromkeys(re.findall(r'Parser key "([\w.]+)"', message)))
    owner = re.findall(r"class_path '([\w.]+)'", message)
    message = re.sub(r"Group '(.+?)' does not accept option '(.+?)'", r"Option '\1.\2' is not accepted", message)
    if unknown := re.search(r"Option '(.+?)' is not accepted|unrecognized arguments: -*([^\s=]+)", message):
        group, _, name = f"{option}.{unknown[1] or unknown[2]}".strip(".").replace("init_args.", "").rpartition(".")
        kind = pydoc.locate(owner[-1]) if owner else lightning.Trainer if group == "trainer" else None
        where = f"--{group}.help {owner[-1]}" if owner else "--help"
        close = suggestion(name, _options_of(kind)) if isinstance(kind, type) else ""
        return f"There is no option '{f'{group}.{name}'.strip('.')}'.{close} `lightning {verb} {where}` lists them."
    if required := re.search(r"arguments are required: (.*)", message):
        return f"`lightning {verb}` needs --{required[1]}."
    expected = [_TYPE_WORDS[word] for word in re.findall(r"Expected a <class '(\w+)'>", message) if word in _TYPE_WORDS]
    given = re.search(r"(?:Given|Got) value: (.*)", message)
    if option and expected and given:
        return f"--{option} is {given[1]}; it must be {' or '.join(dict.fromkeys(expected))}."
    if problem := re.search(r"Problem with given class_path ('.+?'):\s+(.*)", message):
        return f"--{option} {problem[1]}: {problem[2]}"
    return message


def _options_of(kind: type) -> set[str]:
    return {name for base in kind.__mro__[:-1] for name in inspect.signature(base).parameters}
