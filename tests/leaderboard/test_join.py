"""A bundle must behave as the modules that it was made from. Each case runs both, and compares."""

import random
import subprocess
import sys

import pytest

from leaderboard.bundling.bundle import make_bundle
from leaderboard.errors import BoardError

SAME = {
    "clashing functions and constants": {
        "a.py": "N = 1\ndef _f(x=N): return x + N\ndef g(): return _f()",
        "b.py": "N = 'é'\ndef _f(N=2): return N\ndef g(): return 'é', _f(N=5), f'{N!r:>4}', [N for N in N]",
        "submission.py": "from a import g\nfrom b import g as h\nN = 7\ndef custom_kernel(): return g(), h(), N",
    },
    "modules by attribute": {
        "pkg/__init__.py": "from .deep.inner import value\nVERSION = 3",
        "pkg/deep/inner.py": "from .. import other\nvalue = other.base.real + 1",
        "pkg/other.py": "base = 10",
        "submission.py": """
            import pkg.deep.inner, math
            import pkg.other as o
            def custom_kernel(base=0, value=1): return pkg.deep.inner.value, pkg.value, o.base, pkg.VERSION, math.pi
        """,
    },
    "a built-in that one module redefines": {
        "a.py": "def max(*_): return 'mine'",
        "submission.py": "import a\ndef custom_kernel(): return max(1, 2), a.max(1, 2)",
    },
    "outside imports under one name": {
        "a.py": "from math import pow\nimport json as codec\ndef f(): return pow(2, 2), codec.dumps(1)",
        "b.py": "from operator import pow\nimport pickle as codec, os.path\ndef f(): return pow(2, 2), codec.__name__",
        "submission.py": "import a, b\nos = 1\ndef custom_kernel(): return a.f(), b.f(), os, b.os.path.sep",
    },
    "global state": {
        "a.py": "count = 0\ndef bump():\n    global count\n    count += 1",
        "submission.py": """
            import a
            from a import count, bump
            def custom_kernel():
                bump()
                return count, a.count
        """,
    },
    "imports in functions and branches": {
        "a.py": "def run(): return 'a'",
        "b.py": "from submission import SUFFIX\ndef run(): return 'b' + SUFFIX",
        "submission.py": """
            SUFFIX = '!'
            try:
                from a import run as first
            except ImportError:
                first = None
            def pick(flag):
                if flag:
                    from a import run
                else:
                    from b import run
                return run()
            def custom_kernel():
                from b import run; import a
                return pick(0), pick(1), run(), first(), a.run()
        """,
    },
    "an entry point from elsewhere": {
        "a.py": "def custom_kernel(): return 1\nif __name__ == '__main__':\n    import missing\n    print('never')",
        "submission.py": "from a import custom_kernel",
    },
    "star imports": {
        "a.py": "__all__ = ['x']\nx = y = 1",
        "b.py": "z = _w = 2",
        "submission.py": "y = _w = 0\nfrom a import *\nfrom b import *\ndef custom_kernel(): return x, y, z, _w",
    },
    "classes": {
        "a.py": """
            from __future__ import annotations
            from dataclasses import dataclass
            size = 1
            @dataclass
            class Tile:
                size: int = size
                twice = size * 2
                def outer(self): return size
        """,
        "submission.py": """
            from a import Tile as Other
            size = 5
            class Tile(Other): pass
            def custom_kernel(): return Tile(3).size, Tile().size, Tile.twice, Tile().outer(), size
        """,
    },
    "annotations postponed in one module only": {
        "a.py": "from __future__ import annotations\nclass A:\n    x: list['A']\n    def f(self, y: int) -> A: ...",
        "submission.py": """
            from a import A
            class B: x: float
            def custom_kernel(): return A.__annotations__, A.f.__annotations__, B.__annotations__['x'] is float
        """,
    },
    "rarer ways to bind": {
        "a.py": """
            for item in (1, 2): pass
            seen = [last := n for n in range(3)]
            try: 1 / 0
            except ZeroDivisionError as error: kind = type(error).__name__
            match {'k': 4}:
                case {'k': found, **rest}: pass
            def closure():
                item = 0
                def inner():
                    nonlocal item
                    item += 1
                inner()
                return item, (lambda last=last: last)()
        """,
        "submission.py": """
            import a
            item = last = error = found = rest = 'mine'
            def custom_kernel(): return a.item, a.last, a.kind, a.found, a.rest, a.closure(), item, error, found
        """,
    },
    "modules that import each other": {
        "a.py": "import b\ndef even(n): return n == 0 or b.odd(n - 1)",
        "b.py": "import a\ndef odd(n): return n != 0 and a.even(n - 1)",
        "submission.py": "import a\ndef custom_kernel(): return a.even(4), a.even(3)",
    },
    "the user's own utils": {
        "utils.py": "print('loaded')",
        "submission.py": "import utils\nfrom typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from b import T\n"
        "def custom_kernel(x: 'T' = 0): return x",
        "b.py": "print('for type checkers only')\nT = int",
    },
}
REFUSED = {
    "line 2: it uses the module a as a value": "import a\ncustom_kernel = getattr(a, 'f')",
    "line 2: it assigns to a.f": "import a\na.f = custom_kernel = 1",
    "line 1: a does not define g": "from a import g as custom_kernel",
    r"line 2: `import \*`": "import a\nfrom math import *\ncustom_kernel = a.f",
    "line 1: a is bound more than once": "import a\na = custom_kernel = 1",
    "does not define custom_kernel": "import a",
    "put k.cu in a string": "custom_kernel = open('k.cu')",
    "not valid Python": "def custom_kernel(:",
}


def assert_same_behaviour(submission, tmp_path):
    alone = tmp_path / "alone"
    alone.mkdir()
    (alone / "submission.py").write_text(make_bundle(submission, {}, None, None).text, encoding="utf-8")
    command = [sys.executable, "-S", "-E", "-c", "import submission; print(ascii(submission.custom_kernel()))"]
    assert subprocess.check_output(command, cwd=alone) == subprocess.check_output(command, cwd=submission.parent)


@pytest.mark.parametrize("case", SAME)
def test_joined_modules_behave_the_same(project, tmp_path, case):
    assert_same_behaviour(project(SAME[case]), tmp_path)


@pytest.mark.parametrize("seed", range(25))
def test_random_modules_over_a_few_names(project, tmp_path, seed):
    rng, names, files = random.Random(seed), ["x", "y", "z", "len", "m0_x"], {}
    for index in range(4):
        lines = []
        for name in names:
            other, source = rng.choice(names), f"m{rng.randrange(index or 1)}"
            options = [f"{name} = '{index}{name}'"] + [f"from {source} import {other} as {name}"] * bool(index)
            lines += rng.choices(options, k=rng.choice((1, 1, 2)))
        body = [f"{rng.choice(names)} = 'local'", f"import m{index - 1}" if index else "pass"]
        body += [f"from m{rng.randrange(index)} import {rng.choice(names)} as {rng.choice(names)}"] if index else []
        earlier = f"m{index - 1}.custom_kernel(), m{index - 1}.{rng.choice(names)}" if index else ""
        lines.append("\n    ".join(["def custom_kernel():", *body, f"return {', '.join(names)}, {earlier}"]))
        files["submission.py" if index == 3 else f"m{index}.py"] = "\n".join(lines)
    assert_same_behaviour(project(files), tmp_path)


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_joined_is_refused(project, reason):
    with pytest.raises(BoardError, match=reason):
        make_bundle(project({"a.py": "f = 1", "k.cu": "", "submission.py": REFUSED[reason]}), {}, None, None)
