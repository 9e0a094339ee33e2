"""The fingerprints of the real stages, against what those stages really execute."""

import ast
import random
import re
import shutil
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

from threatscope.config.params import load_params
from threatscope.pipeline.fingerprints.boundaries import AROUND_STAGES, REGISTRY, SECTIONS
from threatscope.pipeline.fingerprints.definitions import Definitions
from threatscope.pipeline.fingerprints.hashing import hash_code
from threatscope.pipeline.fingerprints.libraries import DISTRIBUTIONS
from threatscope.pipeline.fingerprints.sources import SourceTree, Symbol
from threatscope.pipeline.fingerprints.stages import DATASET_STAGES, STAGES, code_of_stage, stage_fingerprints
from threatscope.pipeline.installation import PACKAGE_FOLDER, write_fingerprints

from projects import editing, run_stages, small_project

MODEL_STAGES = ("train", "package", "evaluate", "register")
TRACKING_FILES = ("registry/runs.py", "registry/store.py", "registry/relocation.py", "config/tracking.py")
OTHER_OPERATOR = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}


@pytest.fixture
def package(tmp_path):
    """A copy of the package, to edit."""
    ignored = shutil.ignore_patterns("__pycache__", "template")
    return shutil.copytree(PACKAGE_FOLDER, tmp_path / "code" / "threatscope", ignore=ignored)


@pytest.fixture(scope="module")
def definitions():
    return Definitions(SourceTree({"threatscope": PACKAGE_FOLDER}))


def module_name(path):
    return ".".join(Path(path).relative_to(PACKAGE_FOLDER.parent).with_suffix("").parts)


def is_logging(statement):
    if isinstance(statement, ast.If | ast.For):
        return all(map(is_logging, statement.body + statement.orelse))
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("logger.")


def returns_error(statement):
    return isinstance(statement, ast.Return) and re.match(r"return \w*Error\(", ast.unparse(statement))


@cache
def lines_of_messages(path):
    """The lines that only log or raise."""
    nodes = [node for node in ast.walk(ast.parse(Path(path).read_text())) if isinstance(node, ast.stmt)]
    messages = [node for node in nodes if isinstance(node, ast.Raise) or is_logging(node) or returns_error(node)]
    return {line for node in messages for line in range(node.lineno, node.end_lineno + 1)}


@contextmanager
def tracing():
    """Collects the lines of our code that each function executes, unless it runs for a message or for an import."""
    executed = defaultdict(set)

    parsing = threading.RLock()  # Python 3.11 cannot parse source in two threads at once.

    def is_ours(frame):
        path = frame.f_code.co_filename
        return path.startswith(str(PACKAGE_FOLDER)) and path.endswith(".py")  # Templates have frames too.

    def on_line(frame, event, _):
        if event == "line":
            executed[frame.f_code.co_filename, frame.f_code.co_qualname].add(frame.f_lineno)
        return on_line

    def on_call(frame, *_):
        if not is_ours(frame):
            return None
        while frame:
            with parsing:
                is_message = is_ours(frame) and frame.f_lineno in lines_of_messages(frame.f_code.co_filename)
            if is_message or (is_ours(frame) and frame.f_code.co_name == "<module>"):
                return None
            frame = frame.f_back
        return on_line

    earlier = sys.gettrace()
    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        yield executed
    finally:
        sys.settrace(earlier)
        threading.settrace(None)


def trace_stage(project, stage, target):
    module = import_module(f"threatscope.pipeline.stages.{stage}")
    params = load_params(project.params)
    with tracing() as executed:
        module.run(project, params, target)
    if stage == "train":  # It logs its run to MLflow, which does not change the weights.
        return {
            (path, name): lines
            for (path, name), lines in executed.items()
            if not path.endswith(TRACKING_FILES) and name != "ProjectPaths.database"
        }
    return executed


def assert_all_is_reached(definitions, stage, executed):
    code = code_of_stage(definitions, stage)
    methods = {(unit.owner, unit.method) for unit in code.units}
    missed = []
    for path, qualified_name in executed:
        name, _, inner = qualified_name.partition(".")
        symbol, method = Symbol(module_name(path), name), inner.partition(".")[0]
        is_method = symbol in code.classes and method in code.classes[symbol].methods
        if not name.startswith("<") and (symbol, method if is_method else None) not in methods:
            missed.append(f"{symbol.module}: {qualified_name}")
    assert len(executed) > 3
    assert missed == []


def mutate(path, lines, rng):
    """Change one constant or operator on one of `lines`. Returns the line, or None if they have none."""
    tree = ast.parse(path.read_text())
    nodes = list(ast.walk(tree))
    annotations = [getattr(node, name, None) for node in nodes for name in ("annotation", "returns")]
    docstrings = [node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)]
    inert = {inner for node in annotations + docstrings if node for inner in ast.walk(node)}
    candidates = [
        node
        for node in nodes
        if getattr(node, "lineno", None) in lines and node not in inert
        if (isinstance(node, ast.Constant) and isinstance(node.value, int | float | str))
        or type(getattr(node, "op", None) or getattr(node, "ops", [None])[0]) in OTHER_OPERATOR
    ]
    if not candidates:
        return None
    node = rng.choice(candidates)
    if isinstance(node, ast.Constant):
        node.value += "x" if isinstance(node.value, str) else 1
    elif isinstance(node, ast.Compare):
        node.ops[0] = OTHER_OPERATOR[type(node.ops[0])]()
    else:
        node.op = OTHER_OPERATOR[type(node.op)]()
    path.write_text(ast.unparse(tree))
    return node.lineno


def assert_mutations_are_seen(definitions, package, stage, executed, count):
    rng = random.Random(stage)
    original_hash = hash_code(code_of_stage(definitions, stage))
    functions = sorted(executed)
    rng.shuffle(functions)
    mutated = 0
    for file, name in functions:
        path = package / Path(file).relative_to(PACKAGE_FOLDER)
        if line := mutate(path, executed[file, name] - lines_of_messages(file), rng):
            code = code_of_stage(Definitions(SourceTree({"threatscope": package})), stage)
            assert hash_code(code) != original_hash, f"{stage} misses {file}, line {line}"
            shutil.copyfile(file, path)
            mutated += 1
        if mutated == count:
            break
    assert mutated >= min(count, 5)


def data_project(folder):
    project = small_project(folder, images=50)
    with editing(project) as params:
        params["datasets"]["xray"] |= {
            "balance": {"enabled": True},
            "bootstrap": {"alpha": 2},
            "denoise": {"wiener": 3},
        }
    write_fingerprints(project)
    return project


@pytest.mark.parametrize("mutations", [1, pytest.param(20, marks=pytest.mark.long)])
def test_a_data_stage_is_rerun_for_any_code_that_it_executes(tmp_path, definitions, package, mutations):
    import_module("great_expectations")  # An import takes much longer while it is traced.
    project = data_project(tmp_path / "project")
    for stage in DATASET_STAGES:
        executed = trace_stage(project, stage, "xray")
        assert_all_is_reached(definitions, stage, executed)
        assert_mutations_are_seen(definitions, package, stage, executed, mutations)


@pytest.mark.long
def test_a_model_stage_is_rerun_for_any_code_that_it_executes(tmp_path, definitions, package):
    for library in ("ultralytics", "openvino", "mlflow", "torch._dynamo"):
        import_module(library)
    project = data_project(tmp_path / "project")
    run_stages(project, "xray", *DATASET_STAGES)
    for stage in MODEL_STAGES:
        executed = trace_stage(project, stage, "gema")
        assert_all_is_reached(definitions, stage, executed)
        assert_mutations_are_seen(definitions, package, stage, executed, 10)


def test_each_stage_reaches_its_own_settings_and_a_data_stage_no_others(definitions):
    sections = {stage: stage.title() for stage in STAGES[:10]} | {"report": "Denoise"}
    for stage, section in sections.items():
        classes = code_of_stage(definitions, stage).classes
        settings = {symbol.name for symbol in classes if symbol.module.startswith("threatscope.config.")}
        assert section in settings
        assert "Gate" not in settings
        if stage in (*DATASET_STAGES, "train"):
            assert "Evaluate" not in settings
    assert Symbol("threatscope.config.gate", "Gate") in code_of_stage(definitions, "register").classes


def test_every_boundary_names_code_that_exists(definitions):
    for user, used in {**AROUND_STAGES, **REGISTRY, **SECTIONS}.items():
        for name in (user, *used):
            symbol, rest = definitions.tree.resolve(["threatscope", *name.split(".")])
            assert (".".join(filter(None, symbol)), list(rest)) == (f"threatscope.{name}", [])


def stages_changed_by(definitions, package, edits, stages):
    """Return those of `stages` whose hash changes when, in each file, a text is replaced."""
    for file, old, new in edits:
        text = (package / file).read_text()
        assert old in text
        (package / file).write_text(text.replace(old, new, 1))
    edited = Definitions(SourceTree({"threatscope": package}))
    return {s for s in stages if hash_code(code_of_stage(edited, s)) != hash_code(code_of_stage(definitions, s))}


SEEDING = """    tracking: Tracking

    @model_validator(mode="before")
    @classmethod
    def _seed(cls, values):
        for model in values["models"].values():
            model["train"].setdefault("seed", 7)
        return values
"""
BALANCING = """    denoise: Denoise

    def model_post_init(self, context):
        object.__setattr__(self, "balance", Balance(enabled=True))
"""
LOADING = "    params = load_params(project.params)\n"


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (("config/params.py", "    tracking: Tracking\n", SEEDING), {"balance", "train"}),
        (("config/datasets.py", "    denoise: Denoise\n", BALANCING), {"balance"}),
        (("config/params.py", "    gate: Gate\n", "    gate: Gate\n    model_config = {'strict': False}\n"), {"train"}),
        (("config/params.py", 'YAML(typ="safe")', 'YAML(typ="base")'), {"balance", "train"}),
        (("pipeline/stages/dispatch.py", LOADING, f"{LOADING}        params.models.clear()\n"), {"balance", "train"}),
        (("config/datasets.py", "enabled: bool = False", "enabled: bool = True"), {"balance"}),
    ],
)
def test_the_code_that_builds_the_settings_of_a_stage_counts(definitions, package, edit, changed):
    assert stages_changed_by(definitions, package, [edit], ("balance", "train")) == changed


def test_edits_to_releasing_and_serving_and_to_a_message_rerun_only_register(definitions, package):
    edits = [
        ("config/gate.py", "class Gate(Section):", "class Gate(Section):\n    more: Margins = Margins(overall=0.1)"),
        ("config/gate.py", "map50: Score = 0.5", "map50: Score = 0.6"),
        ("core/settings.py", "is missing. Add it.", "is absent."),
    ]
    folders = ("release/gate", "release/audit_log", "runtime/record", "runtime/lane", "serving", "cli")
    files = [path for folder in folders for path in (package / folder).rglob("*.py")]
    for path in [*files, package / "release/registry/model_card.py", package / "release/registry/resolver.py"]:
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name != "bundle_report":  # That page is `evaluate`'s result.
                node.body.append(ast.Return(ast.Constant(1)))
        path.write_text(ast.unparse(tree))
    assert stages_changed_by(definitions, package, edits, STAGES) == {"register"}


def test_the_backends_that_are_imported_by_name_are_reached(definitions):
    for stage in ("package", "evaluate"):
        modules = {symbol.module for symbol in code_of_stage(definitions, stage).symbols if symbol.name}
        assert {"threatscope.models.torch_backend", "threatscope.runtime.backends.openvino"} <= modules


class Rewording(ast.NodeTransformer):
    """Rewrites docstrings, adds log calls, changes annotations, and renames the variables of loops."""

    def visit_FunctionDef(self, function):
        self.generic_visit(function)
        if not function.decorator_list:
            function.returns = ast.Tuple([function.returns or ast.Constant(None)], ast.Load())
        function.body[:0] = ast.parse("'Reworded.'\nlogging.getLogger(__name__).debug('Called.')").body
        nodes = list(ast.walk(function))
        if not any(isinstance(node, ast.Lambda | ast.FunctionDef | ast.ClassDef) for node in nodes[1:]):
            loops = [node.target for node in nodes if isinstance(node, ast.For)]
            names = {target.id for target in loops if isinstance(target, ast.Name)}
            names -= {node.arg for node in nodes if isinstance(node, ast.arg)}
            for node in nodes:
                if isinstance(node, ast.Name) and node.id in names:
                    node.id += "_renamed"
        return function


def test_rewording_and_renaming_all_over_the_package_changes_no_fingerprint(package, tmp_path, monkeypatch):
    original = stage_fingerprints(PACKAGE_FOLDER)
    renames = r"\b(write_atomically|ThreatscopeError|SEEN|in_split|core\.errors)\b"
    (package / "core" / "errors.py").rename(package / "core" / "errors_renamed.py")
    for path in package.rglob("*.py"):
        if path.relative_to(package).parts[0] not in ("cli", "orchestration", "serving"):
            tree = Rewording().visit(ast.parse(re.sub(renames, r"\1_renamed", path.read_text())))
            functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
            tree.body = [node for node in tree.body if node not in functions] + functions[::-1]
            path.write_text(f"# A comment.\n{ast.unparse(tree)}\n\ndef unused():\n    return 1\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert stage_fingerprints(package) == original


def install(folder, name, version):
    (folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (folder / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


SCORING = {"package", "evaluate", "trial"}


@pytest.mark.parametrize(
    ("library", "stages"),
    [
        ("torch", {"train", *SCORING}),
        ("torchvision", {"train", *SCORING}),
        ("timm", {"train", *SCORING}),
        ("openvino", {"train", *SCORING}),  # It may run a teacher.
        ("nncf", {"package", "trial"}),
        ("pillow", {"ingest", "denoise", "report", "train", *SCORING}),
        ("imagecodecs", {"ingest", "denoise", "report", "train", *SCORING}),
        ("great_expectations", {"validate", "split", "balance", "bootstrap"}),
        ("pydantic", {"ingest"}),
        *((library, set()) for library in ("mlflow", "rich", "boto3", "dvc")),
    ],
)
def test_a_new_version_of_a_library_changes_the_stages_that_it_computes_for(tmp_path, monkeypatch, library, stages):
    before = stage_fingerprints(PACKAGE_FOLDER)
    install(tmp_path, library, "99.1")
    monkeypatch.syspath_prepend(tmp_path)
    after = stage_fingerprints(PACKAGE_FOLDER)
    assert {stage for stage in STAGES if before[stage].text != after[stage].text} == stages
    assert all(f"{library.replace('_', '-')}: 99.1\n" in after[stage].text for stage in stages)


def test_builds_of_one_version_have_one_fingerprint(tmp_path, monkeypatch):
    texts = set()
    for build in ("cpu", "cu130"):
        install(tmp_path / build, "torch", f"99.1+{build}")
        monkeypatch.syspath_prepend(tmp_path / build)
        texts.add(stage_fingerprints(PACKAGE_FOLDER)["train"].text)
    assert len(texts) == 1


def test_every_library_that_counts_is_listed():
    """One that is not listed counts too, but finding its distribution costs every stage a second."""
    listed = {names[0] for names in DISTRIBUTIONS.values()}
    for fingerprint in stage_fingerprints(PACKAGE_FOLDER).values():
        assert {library.name for library in fingerprint.libraries} <= listed
