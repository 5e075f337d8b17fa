"""`preflight run` puts this folder first on PYTHONPATH, so every Python 3 of the job starts here, however old.

It only waits for torch.distributed to be imported, and then gives way to the sitecustomize that it hides.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _TorchWatcher:
    def find_spec(self, name: str, *_: object) -> object:
        if name != "torch.distributed.distributed_c10d":
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(self)  # type: ignore[arg-type]
        spec = find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module):  # type: ignore[no-untyped-def]
                execute(module)
                _wrap(module)

            spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec


def _wrap(c10d: object) -> None:
    import importlib.machinery

    try:
        package = importlib.machinery.ModuleSpec("preflight_hook", None, is_package=True)
        package.submodule_search_locations = [os.path.dirname(_FOLDER)]
        sys.modules[package.name] = importlib.util.module_from_spec(package)
        importlib.import_module("preflight_hook.wrapping").wrap(c10d)
    except Exception as error:
        print("preflight: this rank is not checked:", repr(error), file=sys.stderr)


def _give_way() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    own = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if sys.version_info[:2] >= (3, 8) and os.environ.keys() & {"PYTHON_PREFLIGHT", "PYTHON_PREFLIGHT_WATCH"}:
    sys.meta_path.insert(0, _TorchWatcher())  # type: ignore[arg-type]
_give_way()
