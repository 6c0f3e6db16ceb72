"""What CONTRIBUTING.md asks of the source's shape, where import-linter cannot check it."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / folder for folder in ("client", "core", "protos", "service")]
MODULES = [
    path for package in PACKAGES for path in package.rglob("*.py") if "_pb2" not in path.name
]
FOLDERS = Counter(path.parent for path in MODULES if path.name != "__init__.py")
MAP = (ROOT / "docs/architecture.md").read_text()


def test_every_module_and_class_says_what_it_is():
    assert not [
        f"{path.relative_to(ROOT)}: {getattr(node, 'name', 'the module')}"
        for path in MODULES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]


def test_no_module_imports_a_package_that_it_is_in():
    """import-linter misses such a circle."""
    packages = ["afield", "afield_core", "afield_proto", "afield_service"]
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=True, cache_dir=None)
    assert not [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if module.startswith(f"{imported}.")
    ]


@pytest.mark.parametrize(
    ("module", "unneeded"),
    [
        ("cli", "numpy"),
        ("launch.cluster", "numpy"),
        ("worker.processes.fork_server_main", "grpc"),
    ],
)
def test_a_process_starts_without_the_large_library_that_it_does_not_use(module, unneeded):
    code = f"import sys, afield_service.{module}; sys.exit({unneeded!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_no_folder_has_more_than_twenty_modules():
    assert not {folder: count for folder, count in FOLDERS.items() if count > 20}


def test_the_map_has_every_folder():
    assert not [folder for folder in FOLDERS if f"{folder.name}/" not in MAP]


def test_the_files_that_the_map_and_the_guide_name_exist():
    text = MAP + (ROOT / "CONTRIBUTING.md").read_text()
    paths = [path.as_posix() for path in [*MODULES, *(ROOT / "tests").rglob("*.py")]]
    named = re.findall(r"`([\w/]+\.py)`", text)
    assert named
    assert not [name for name in named if not any(path.endswith(f"/{name}") for path in paths)]


def test_the_map_has_every_thread():
    source = "".join(path.read_text() for path in MODULES)
    threads = set(re.findall(r'(?:name=|_THREADS, )"(afield-[a-z-]+)"', source))
    assert threads
    assert not {name for name in threads if f"`{name}`" not in MAP}


def test_grpcio_is_used_through_its_public_api_alone():
    """Its private parts change in any release, and are hidden by a channel that is wrapped."""
    private = r"cygrpc|\bgrpc(\.aio)?\._|from grpc(\.aio)? import _|grpc\.experimental|_rpc_event"
    # What the code calls gRPC's own objects.
    private += r"|\b(channel|call|server|frames)\._[a-z]"
    sources = {path: path.read_text() for path in [*MODULES, *ROOT.glob("benchmarks/**/*.py")]}
    assert not {path: found[0] for path in sources if (found := re.search(private, sources[path]))}
