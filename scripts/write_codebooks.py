"""write_codebooks.py WHEEL HEADER: writes the IQ formats' codebooks, read from the gguf package, as C++."""

import ast
import sys
import zipfile
from pathlib import Path

# In the order of the fields of Codebooks.
FORMATS = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def points(definition: ast.ClassDef) -> list[int]:
    """Each point's codes, a byte each. The package keeps them as hexadecimal text, at 2 or 4 bits each."""
    fields = {
        ast.unparse(line.targets[0]): line.value for line in definition.body if isinstance(line, ast.Assign)
    }
    count, width = ast.literal_eval(fields["grid_shape"])
    packed = bytes.fromhex(ast.literal_eval(fields["grid_hex"]).decode())
    bits = len(packed) * 8 // (count * width)
    codes = bytes(byte >> shift & (1 << bits) - 1 for byte in packed for shift in range(0, 8, bits))
    return [int.from_bytes(codes[first : first + width], "little") for first in range(0, len(codes), width)]


def main() -> None:
    wheel, header = sys.argv[1:]
    with zipfile.ZipFile(wheel) as archive:
        module = ast.parse(archive.read("gguf/quants.py"))
        licence = archive.read(
            next(name for name in archive.namelist() if name.endswith("/LICENSE"))
        ).decode()
    classes = {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}
    lines = ["#pragma once", "", "// Generated from the gguf package, whose licence follows.", "//"]
    lines += [f"// {line}".rstrip() for line in licence.splitlines()]
    lines += ["", '#include "quant/integer_blocks.h"', "", "namespace qwick {", ""]
    lines += ["inline constexpr Codebooks kCodebooks = {"]
    lines += ["    {" + ", ".join(map(hex, points(classes[name]))) + "}," for name in FORMATS]
    lines += ["};", "", "}  // namespace qwick", ""]
    text = "\n".join(lines)
    path = Path(header)
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
