"""Builds a virtual environment that has a job's requirements on top of the interpreter's own packages."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import time
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_distjob.runtime.packages import uv
from airflow_provider_distjob.runtime.packages.cache import PackageCache
from airflow_provider_distjob.runtime.packages.interpreter import Interpreter, distributions
from airflow_provider_distjob.runtime.protocol.messages import say
from airflow_provider_distjob.runtime.protocol.setup import Requirements, normalized_name

_Packages = Mapping[str, importlib.metadata.Distribution]
_LAYOUT_VERSION = 1
_LISTS = ".distjob-"
_PRETEND_VERSION = "SETUPTOOLS_SCM_PRETEND_VERSION"
_PLACEHOLDER = "distjob-placeholder"


class Versions(NamedTuple):
    """A requirement for the exact version of each package, by the package's name."""

    installed: dict[str, str]
    inherited: dict[str, str]
    """The packages that come from the interpreter."""

    def needed_to_match(self, leader: Versions) -> list[str]:
        """What to install here, so that each package that either node has installed is in the leader's version."""
        wanted = {name: pin for name, pin in leader.inherited.items() if name in self.installed}
        own = {**self.inherited, **self.installed}
        return sorted(pin for name, pin in {**wanted, **leader.installed}.items() if not _same(own.get(name, ""), pin))


class Environment(NamedTuple):
    entry: Path
    """Its folder in the cache."""

    @property
    def prefix(self) -> Path:
        return self.entry / "venv"

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def site(self) -> Path:
        return next(self.prefix.glob("lib/*/site-packages"))

    @property
    def code(self) -> Path:
        """The copy of a job's code in which its project was built. The environment outlives that job's own folder."""
        return self.entry / "code"

    @property
    def notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = json.loads((self.entry / "notes.json").read_bytes())
        return notes

    @property
    def versions(self) -> Versions:
        return Versions(*self.notes["versions"])


class Installer:
    def __init__(self, requirements: Requirements, interpreter: Interpreter, cache: PackageCache) -> None:
        self._requirements = requirements
        self._interpreter = interpreter
        self._cache = cache

    def environment(self, pins: Sequence[str] = ()) -> Environment:
        """Find the environment in the cache, or build it. ``pins`` replace the versions that would be chosen."""
        requirements = self._requirements
        lines = [os.path.expandvars(line) for line in (*requirements.options, *requirements.lines)]
        indexes = {name: value for name, value in uv.settings().items() if not name.endswith(("_PASSWORD", "_TOKEN"))}
        content = [dataclasses.asdict(requirements), lines, pins, indexes, self._interpreter.fingerprint]
        key = hashlib.sha256(json.dumps([_LAYOUT_VERSION, *content], sort_keys=True).encode()).hexdigest()[:24]
        return Environment(self._cache.get(key, lambda entry: self._build(Environment(entry), pins)))

    def matching(self, own: Environment, leader: Versions) -> Environment:
        """An environment with the leader's versions. A release or an older cache can make a node's own differ."""
        if self._requirements.is_locked or not (pins := own.versions.needed_to_match(leader)):
            return own
        say(f"This node takes the versions that the job's first node has: {', '.join(pins)}.")
        return self.environment(pins)

    def _build(self, environment: Environment, pins: Sequence[str]) -> None:
        began, entry, base = time.monotonic(), environment.entry, self._interpreter
        say(f"Installing packages on top of {base.path}.")
        with self._cache.downloads() as downloads:
            tool = uv.Uv(base, self._cache, downloads)
            tool.run("venv", "--quiet", "--no-project", "--python", base.path, environment.prefix, folder=entry)
            site = environment.site
            # --system-site-packages would not do: it skips the interpreter if that is itself a virtual environment.
            write_path_file(site / "zz_interpreter.pth", base.package_folders)

            inherited = distributions(base.package_folders)
            _write_placeholders(site, inherited)
            # uv would replace a package whose dependencies are unmet, as those of a vendor's build of torch often are.
            inconsistent = tool.inconsistent_packages(environment.python) & inherited.keys()
            _write_placeholders(site, {name: inherited[name] for name in inconsistent}, with_dependencies=False)
            if self._requirements.code_folder is not None:
                shutil.copytree(Path.cwd(), environment.code, symlinks=True)
            shipped = _files_in(environment.code)
            self._install(tool, environment, inherited, pins)
        for marker in site.glob(f"*.dist-info/{_PLACEHOLDER}"):
            shutil.rmtree(marker.parent)
        installed = {name: pin for name, one in distributions([site]).items() if (pin := _pin(name, one))}
        public = {name: f"{name}=={one.version.partition('+')[0]}" for name, one in inherited.items()}
        # A build can leave files beside the sources, such as compiled extensions, which each job's code then needs.
        built = [name for name, _ in _files_in(environment.code) - shipped if _LISTS not in name]
        notes = {"versions": Versions(installed, public), "script_folders": base.script_folders, "built_files": built}
        (entry / "notes.json").write_text(json.dumps(notes))
        say(f"The packages are installed, after {time.monotonic() - began:.0f} s.")

    def _install(self, tool: uv.Uv, environment: Environment, inherited: _Packages, pins: Sequence[str]) -> None:
        requirements, site = self._requirements, environment.site
        folder = environment.entry if requirements.code_folder is None else environment.code / requirements.code_folder
        install: list[str | Path] = ["pip", "install", "--python", environment.python]

        def listed(name: str, lines: Iterable[str]) -> Path:
            # uv takes a relative --find-links from the folder of the file that has it.
            (path := folder / f"{_LISTS}{name}.txt").write_text("".join(f"{line}\n" for line in lines))
            return path

        env = {
            **_url_logins([*requirements.options, *requirements.lines]),
            "UV_PROJECT_ENVIRONMENT": str(environment.prefix),
        }
        # The copy has no .git, from which setuptools-scm would take the project's version.
        if requirements.project_name and not any(name.startswith(_PRETEND_VERSION) for name in os.environ):
            env[f"{_PRETEND_VERSION}_FOR_{normalized_name(requirements.project_name).replace('-', '_').upper()}"] = "0"
        arguments: list[str | Path]
        if requirements.is_locked:
            arguments = ["sync", "--frozen", "--inexact", "--no-dev", "--python", environment.python]
            kept = self._kept_builds(tool, folder, environment, inherited)
            arguments += [f"--no-install-package={name}" for name in kept]
        elif requirements.is_project:
            arguments = [*install, *(["-e", "."] if requirements.is_package else ["-r", "pyproject.toml"])]
        else:
            arguments = [*install, "-r", listed("requirements", [*requirements.options, *requirements.lines])]
            arguments += ["-c", listed("constraints", requirements.constraints)] if requirements.constraints else []
        tool.run(*arguments, folder=folder, env=env)

        if requirements.is_project and not requirements.is_package:
            (site / "project.pth").write_text(f"{folder / 'src'}\n{folder}\n")
        elif requirements.is_locked and normalized_name(requirements.project_name) not in _real_packages(site):
            # uv leaves out a project that has no [build-system], even if it has scripts.
            tool.run(*install, "--no-deps", "-e", ".", folder=folder, env=env)
        if pins:
            tool.run(
                *install, "--no-deps", "-r", listed("pins", [*requirements.options, *pins]), folder=folder, env=env
            )

    def _kept_builds(self, tool: uv.Uv, project: Path, environment: Environment, inherited: _Packages) -> list[str]:
        """The locked packages that are not installed, because the interpreter has its own build of that version.

        A lock's torch 2.5.0 is met by an image's 2.5.0+cu124. What only that package needs stays the image's too,
        since the CUDA libraries of the locked build would hide those that the image's was made for.
        """
        own = {name: one.version for name, one in inherited.items()}
        public = {(name, version.partition("+")[0]) for name, version in own.items() if "+" in version}
        locked = tool.locked_versions(project, environment.python) if public else set()
        if not (builds := sorted(name for name, _ in public & locked if (name, own[name]) not in locked)):
            return []
        kept = ", ".join(f"{name} {own[name]}" for name in builds)
        say(f"The interpreter's build of a locked version is kept, with what it needs: {kept}.")
        return sorted(
            {*builds, *(name for name, _ in locked - tool.locked_versions(project, environment.python, builds))}
        )


def _write_placeholders(site: Path, packages: _Packages, *, with_dependencies: bool = True) -> None:
    """Make uv take the interpreter's packages as installed, since it looks only inside the environment.

    A placeholder lists none of the real files, so when uv needs another version it removes just the placeholder.
    """
    for name, package in packages.items():
        needs = [one for one in package.requires or () if with_dependencies or re.search(r";.*\bextra\b", one)]
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {package.version}"]
        fields += [f"Provides-Extra: {extra}" for extra in package.metadata.get_all("Provides-Extra") or ()]
        record = f"{name.replace('-', '_')}-{package.version.replace('-', '_')}.dist-info"
        files = {"METADATA": [*fields, *(f"Requires-Dist: {one}" for one in needs)], _PLACEHOLDER: []}
        # A build without isolation finds setuptools' own commands through these.
        files["entry_points.txt"] = (package.read_text("entry_points.txt") or "").splitlines()
        files["RECORD"] = [f"{record}/{file},," for file in (*files, "RECORD")]
        (site / record).mkdir(exist_ok=True)
        for file, lines in files.items():
            (site / record / file).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def _real_packages(site: Path) -> set[str]:
    return {name for name, one in distributions([site]).items() if one.read_text(_PLACEHOLDER) is None}


def write_path_file(path: Path, folders: Iterable[str]) -> None:
    """Put folders of packages on the import path, together with what their own path files add."""
    path.write_text("".join(f"import site; site.addsitedir({folder!a})\n" for folder in folders))


def _files_in(folder: Path) -> set[tuple[str, int]]:
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {(str(path.relative_to(folder)), path.stat().st_mtime_ns) for path in files}


def _url_logins(lines: Sequence[str]) -> dict[str, str]:
    """The variables that are logins in URLs, percent-encoded. A bare / or @ would change the host."""
    text, encoded = "\n".join(lines), {}
    if missing := sorted({*re.findall(r"\$\{(\w+)\}", text)} - os.environ.keys() - {"PROJECT_ROOT"}):
        raise uv.InstallError(f"they use ${{{missing[0]}}}, which is not set. Give it in secret_envs or envs.")
    for login in re.findall(r"://([^/@\s]*)@", text):
        for name in re.findall(r"\$\{(\w+)\}", login):
            value = os.environ.get(name, "").strip()
            if not re.fullmatch(r"(?a)([\w.~:-]|%[0-9A-Fa-f]{2})*", value):
                # A variable that is the whole login holds the colon between the user and the password.
                value = urllib.parse.quote(value, safe="" if ":" in login else ":")
            encoded[name] = value
    return encoded


def _pin(name: str, package: importlib.metadata.Distribution) -> str | None:
    """None for a package from a file or a folder, which is the same on every node anyway."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        subdirectory = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{subdirectory}"
    return None if origin else f"{name}=={package.version}"


def _same(pin: str, other: str) -> bool:
    """Builds of one release, such as 2.5.0+cpu and 2.5.0+cu124, count as the same version."""
    return len({re.sub(r"(==.*)\+.*", r"\1", one) for one in (pin, other)}) == 1
