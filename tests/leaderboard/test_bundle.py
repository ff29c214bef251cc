import ast
import codecs
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from leaderboard.bundling import rules
from leaderboard.bundling.bundle import make_bundle
from leaderboard.bundling.condense import _drop_spaces, _shorten_variables, condense
from leaderboard.bundling.join import join
from leaderboard.commands.bundle import bundle
from leaderboard.contest import is_same_gpu
from leaderboard.errors import BoardError
from leaderboard.imports import Finder
from reference import check_implementation
from task import generate_input

ENTRY = Path(__file__).parents[2] / "submission.py"
KERNEL = "def custom_kernel(data):\n    return data\n"
TARGETS = {"MI355X": ("hip", "gfx950", 64), "H100": ("cuda", 90, 32)}
IMPORT = """
import sys
sys.modules["mxmoe"] = sys.modules["aiter"] = None
import submission as s, torch
"""
RUN = """
data = [item[0].view(item[1]) if type(item) is tuple else item for item in torch.load("input.pt")]
torch.save(s.custom_kernel(tuple(data)), "output.pt")
"""
COMPILE = """
from triton.backends.compiler import GPUTarget
s.multiprocessors, s.architecture = lambda device: 132, lambda device: "gfx950"
x, ids = torch.empty(16, 256, dtype=torch.bfloat16), torch.empty(16, 2, dtype=torch.int32)
shapes = (4, 512, 128), (2048, 8), (4, 256, 128), (1024, 8)
experts = s.Experts.from_shuffled(*(torch.empty(shape, dtype=torch.uint8) for shape in shapes))
launches = s.{backend}_launches(x, experts, ids.float(), ids, x, s.CONTEST, True)
assert launches and all(launch.kernel.compile(launch.arguments, GPUTarget(*{target})).kernel for launch in launches)
"""


def run_alone(folder, made, code):
    """Beside a task.py as bare as the contest's, with mxmoe and aiter out of reach."""
    (folder / "submission.py").write_text(made.text, encoding="utf-8")
    (folder / "task.py").write_text("input_t = output_t = object")
    subprocess.run([sys.executable, "-c", IMPORT + code], cwd=folder, check=True)


@pytest.mark.parametrize(("gpu", "backend"), [("MI355X", "portable"), ("H100", "hopper")])
def test_our_entry_bundles_with_one_backend_and_within_the_rules(gpu, backend):
    made = make_bundle(ENTRY, {}, None, gpu)
    assert made.text.startswith(f"#!POPCORN leaderboard amd-moe-mxfp4\n#!POPCORN gpu {gpu}\n")
    assert len(made.text.encode()) < 100_000 and not rules.size_warning(made.text)
    assert {module.path.parent.name for module in made.modules} & {"hopper", "portable", "cpu"} == {backend}
    assert not {"exec", "eval"} & {node.id for node in ast.walk(ast.parse(made.text)) if isinstance(node, ast.Name)}


@pytest.mark.parametrize(("gpu", "backend"), [("MI355X", "portable"), ("H100", "hopper")])
def test_bundled_kernels_compile_for_their_target(tmp_path, gpu, backend):
    pytest.importorskip("triton")
    run_alone(tmp_path, make_bundle(ENTRY, {}, None, gpu), COMPILE.format(backend=backend, target=TARGETS[gpu]))


@pytest.mark.parametrize("gpu", ["MI355X", "H100"])
def test_kernelguard_accepts_our_entry(gpu):
    pytest.importorskip("kernelguard")
    assert rules.guard_objection(make_bundle(ENTRY, {}, None, gpu).text) is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_our_bundled_entry_is_right_with_nothing_installed(tmp_path, device):
    gpu = "CPU" if device == "cpu" else torch.cuda.get_device_name().replace(" ", "-")
    data = generate_input(512, 256, 8, 2, 1, 20, seed=3, device=device)
    torch.save([(t.view(torch.uint8), t.dtype) if torch.is_tensor(t) else t for t in data], tmp_path / "input.pt")
    run_alone(tmp_path, make_bundle(ENTRY, {"SUBMISSION_MOE_BACKEND": "mxmoe"}, None, gpu), RUN)
    ok, message = check_implementation(data, torch.load(tmp_path / "output.pt"))
    assert ok, message


def test_a_flag_that_our_entry_would_refuse_is_not_bundled():
    with pytest.raises(BoardError, match="SUBMISSION_MOE_BLOCK_M cannot be '48'"):
        make_bundle(ENTRY, {"SUBMISSION_MOE_BLOCK_M": "48"}, None, "CPU")


def test_only_the_library_code_in_use_is_taken(project):
    library = """
        LIMIT = 3
        SPARE = 4
        class Tile:
            "A tile."
            def used(self): return helper()
            # goes with its method
            @property
            def spare(self): return spare_helper()
        def helper(): return LIMIT
        def spare_helper(): return SPARE
    """
    entry = "from mxmoe.tile import Tile\ndef mine(): pass\ndef custom_kernel(): return Tile().used()"
    files = {"mxmoe/__init__.py": "", "mxmoe/tile.py": library, "submission.py": entry}
    text, names = make_bundle(project(files), {}, None, None).text, {}
    exec(text, names)
    assert names["custom_kernel"]() == 3 and "mine" in names
    assert "spare" not in text.lower() and "goes with" not in text


@pytest.mark.parametrize("steps", range(6))
def test_condensing_stops_as_soon_as_the_code_fits(project, steps):
    library = '''
        """The module."""
        def keep(function): return function
        @keep
        def kernel(x: "tl.constexpr", y: int = 2) -> str:
            """A docstring."""
            # a comment
            return """
                # not a comment""" * y  # another
        def host(x: float, *, y: int = 1) -> None:
            """All of its body."""
    '''
    entry = "from mxmoe.k import kernel, host\ndef custom_kernel(x: int):\n    return kernel(x), host(x)  # mine"
    finder = Finder(project({"mxmoe/__init__.py": "", "mxmoe/k.py": library, "submission.py": entry}))
    sections = whole = join(finder, lambda *_: False)
    given_up = []
    for _ in range(steps):
        sections, given_up = condense(whole, sum(len(code) for _, code in sections) - 1)
    text, names = "\n".join(code for _, code in sections), {}
    exec(text, names)
    assert len(given_up) == steps and sections[-1] == whole[-1]
    assert names["custom_kernel"](0) == ("\n        # not a comment" * 2, None)
    assert names["kernel"].__annotations__["x"] == "tl.constexpr"
    lost = [piece not in text for piece in ('    return "', "float", "A docstring", "another", "The module")]
    assert lost == [step < steps for step in range(5)]


def test_shortening_variables_keeps_what_callers_and_other_functions_name():
    code = """
a = 10
@tl.jit
def kernel(first, second: int, SIZE=1):
    total = [first * value + a for value in second]
    return total.count(12) + SIZE, total
def host(first): return first
""".strip()
    text, names = _shorten_variables(code), {"tl": SimpleNamespace(jit=lambda function: function)}
    exec(text, names)
    assert names["kernel"](2, [1, 3], SIZE=5) == (6, [12, 16]) and names["host"](first=1) == 1
    assert not re.search("second|total|value", text)


def test_dropping_spaces_changes_no_syntax_tree():
    tricky = 'a = 1 .real - -2, f"{a = } { {1} }", [b for b in ()] if 0 else "x , y"\nfrom . import c\n'
    for code in (tricky, *(path.read_text() for path in ENTRY.parent.glob("mxmoe/**/*.py"))):
        assert ast.dump(ast.parse(_drop_spaces(code))) == ast.dump(ast.parse(code))
    assert _drop_spaces("if a:\n    b = c * (d + 1)") == "if a:\n    b=c*(d+1)"


def test_flags_are_built_in_before_any_module_reads_them(project, tmp_path):
    value = "it's \"a\" \\ 'b'\nimport this"
    files = {"a.py": "import os\nSEEN = os.environ['FLAG']", "submission.py": f"import a\nprint(a.SEEN)\n{KERNEL}"}
    output = tmp_path / "out.py"
    arguments = ["--submission", str(project(files)), "--env", f"FLAG={value}", "-o", str(output)]
    assert CliRunner().invoke(bundle, arguments).exit_code == 0
    assert subprocess.check_output([sys.executable, output], text=True) == value + "\n"


def test_options_beat_directives_and_each_directive_stands_once(project):
    submission = project({"submission.py": f"#!POPCORN leaderboard mine\n#!POPCORN gpus B200\n{KERNEL}"})
    for options, expected in [((None, None), ["mine", "B200"]), (("Other", "L4"), ["other", "L4"])]:
        lines = make_bundle(submission, {}, *options).text.splitlines()
        assert [line.split()[2] for line in lines if "POPCORN" in line] == expected


def test_a_file_saved_on_windows_bundles_like_a_clean_one(project):
    submission = project({"a.py": "é = 1", "submission.py": f"from a import é\n{KERNEL}"})
    clean = make_bundle(submission, {}, None, None).text
    submission.write_bytes(codecs.BOM_UTF8 + submission.read_bytes().replace(b"\n", b"\r\n"))
    assert make_bundle(submission, {}, None, None).text == clean


def test_the_problems_own_files_stay_out(project):
    files = {"task.py": "", "utils.py": "", "reference.py": "from utils import check"}
    submission = project(files | {"submission.py": f"import task, utils, reference\n{KERNEL}"})
    assert [module.label for module in make_bundle(submission, {}, None, None).modules] == ["submission.py"]


@pytest.mark.parametrize(
    ("helper", "flags", "gpu", "message"),
    [
        ("x = 1\n# from UpStream", {}, None, r"a\.py, line 2: # from UpStream"),
        ("x = 1", {"USE_STREAMS": "1"}, None, "USE_STREAMS"),
        (f"x = '{'x' * 1_000_000}'", {}, None, "at most 1,000,000"),
        ("x = 1", {}, "A100 H100", "not the name of one gpu"),
    ],
    ids=["refused word", "refused word in a flag", "too large", "two GPUs"],
)
def test_server_rules_are_checked(project, helper, flags, gpu, message):
    with pytest.raises(BoardError, match=message):
        make_bundle(project({"a.py": helper, "submission.py": f"import a\n{KERNEL}"}), flags, None, gpu)


def test_a_flag_that_is_set_here_but_not_built_in_is_pointed_out(project, monkeypatch):
    monkeypatch.setenv("SUBMISSION_TILE", "4")
    (warning,) = make_bundle(project({"submission.py": f"F = 'SUBMISSION_TILE'\n{KERNEL}"}), {}, None, None).warnings
    assert "SUBMISSION_TILE" in warning


@pytest.mark.parametrize("name", ["submission.py", "a.py", "empty.py", "task.py"])
def test_no_source_is_overwritten(project, name):
    files = {"a.py": "x = 1", "empty.py": "# soon", "task.py": "y = 2"}
    submission = project(files | {"submission.py": f"import a, empty, task\n{KERNEL}"})
    before = (output := submission.with_name(name)).read_text()
    assert CliRunner().invoke(bundle, ["--submission", str(submission), "-o", str(output)]).exit_code == 2
    assert output.read_text() == before


def test_gpu_names():
    assert is_same_gpu("H100", "NVIDIA H100 80GB HBM3") and is_same_gpu("MI300", "AMD Instinct MI300X")
    assert is_same_gpu("B200_Nebius", "NVIDIA B200") and not is_same_gpu("L4", "NVIDIA L40S")
