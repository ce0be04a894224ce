"""Two types of one name link without a word, and then share one of their destructors."""

import re
from collections import defaultdict

from support.program import ROOT


def test_no_two_files_define_the_same_type():
    files = defaultdict(set)
    for path in (*ROOT.glob("src/**/*.h"), *ROOT.glob("src/**/*.cc"), *ROOT.glob("src/**/*.cu*")):
        text = re.sub(r"(?ms)^namespace \{.*?^\}  // namespace$", "", path.read_text(encoding="utf-8"))
        namespace = ""
        for opened, name in re.findall(
            r"(?m)^namespace (\S+) \{|^(?:class|struct) (\w+)(?: [^;\n]*)? \{", text
        ):
            namespace = opened or namespace
            if name:
                files[namespace, name].add(path.relative_to(ROOT))
    assert len(files) > 100
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
