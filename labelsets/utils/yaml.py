"""The YAML loader for mix files, YOLO dataset files and training configs, with limits on size and nesting."""

from pathlib import Path
from typing import Any

from ..errors import LabelsetsError

# A few aliases can expand to gigabytes, and deep nesting overflows the stack of the C parser.
MAX_BYTES, MAX_ALIASES, MAX_DEPTH = 4 << 20, 100, 20
NULL_SCALARS = ("", "null", "~")


def read_yaml(path: Path, *, typed: bool = False, max_aliases: int = MAX_ALIASES) -> Any:
    """Parse the file at `path`, as `parse_yaml` does."""
    if path.stat().st_size > MAX_BYTES:
        raise LabelsetsError(f"{path}: is larger than the limit of {MAX_BYTES >> 20} MB for YAML")
    return parse_yaml(path.read_bytes(), path, typed=typed, max_aliases=max_aliases)


def parse_yaml(text: bytes | str, origin: object, *, typed: bool = False, max_aliases: int = MAX_ALIASES) -> Any:
    """Parse `text`. Unless `typed` is set, every scalar is a string, so a class may be called `no`, `null` or `007`.

    Raise LabelsetsError, naming `origin`, for invalid YAML, a repeated key or an exceeded limit.
    """
    import yaml

    base_loader: Any = getattr(yaml, "C" * yaml.__with_libyaml__ + ("SafeLoader" if typed else "BaseLoader"))

    class Loader(base_loader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            mapping, seen_keys = super().construct_mapping(node, deep), set()
            for key, _ in node.value:
                if key.value in seen_keys:
                    hint = " (each source of a mix file begins with '- ')" * (key.value == "path")
                    line_number = key.start_mark.line + 1
                    raise LabelsetsError(f"{origin}: line {line_number}: '{key.value}' is given twice{hint}")
                seen_keys.add(key.value)
            return mapping

    depth = alias_count = 0
    try:
        for event in yaml.parse(text, Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            alias_count += isinstance(event, yaml.AliasEvent)
            if depth > MAX_DEPTH:
                raise LabelsetsError(f"{origin}: is nested more than {MAX_DEPTH} levels deep")
            if alias_count > max_aliases:
                raise LabelsetsError(f"{origin}: has more than {max_aliases} YAML aliases")
        return yaml.load(text, Loader)
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise LabelsetsError(f"{origin}: not valid YAML: {cause}") from error
