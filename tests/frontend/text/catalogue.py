"""The operations that a saved file may name, with the defaults that it leaves out.

Before a release, `python -m tests.frontend.text.catalogue` adds what is new. It changes no entry.
"""

import json
from pathlib import Path

from cospan.api import declarations  # noqa: F401
from cospan.frontend.text.value_writer import ValueWriter
from cospan.ir.op import REQUIRED, registry

CATALOGUE = Path(__file__).parent / "golden" / "operations.json"


def entry(kind):
    """The inputs of an operation, and the text of each default, which is None for a required attribute."""
    assert kind in registry, f"the operation {kind} is gone"
    operation, text = registry[kind], ValueWriter(str, None).value
    defaults = {
        name: None if value is REQUIRED else text(value) for name, value in operation.defaults.items()
    }
    return {"inputs": operation.inputs, "attributes": defaults}


def extend():
    entries = json.loads(CATALOGUE.read_text())
    for kind in registry.keys() - {"deferred"}:
        new = entry(kind)
        old = entries.setdefault(kind, new)
        old["attributes"] = new["attributes"] | old["attributes"]
    lines = ",\n".join(f"{json.dumps(kind)}: {json.dumps(entries[kind])}" for kind in sorted(entries))
    CATALOGUE.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    extend()
