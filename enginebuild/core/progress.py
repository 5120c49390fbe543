"""Take a worker through one order: first its warm-ups, and then the step's own function.

A worker that is forked from a warm process inherits that one's Progress, and so its tracer and its warnings.
"""

import contextlib
import gc
import importlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from enginebuild.core.discovery.places import Places
from enginebuild.core.discovery.tracer import Tracer
from enginebuild.core.job import Job
from enginebuild.core.messages import Order, Success, WarmUp
from enginebuild.core.toolchain import Python

_WHOLE_ENVIRONMENT = (
    "the code goes through all of os.environ, so any variable's change runs this step again, and the lock file covers "
    "only those under `env`. Read each by its name instead"
)


class Progress:
    """What a worker has done towards a step."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.done = 0
        """How many of the order's warm-ups this process has done."""
        self.warnings: list[str] = []
        self._tracer: Tracer | None = None
        self._warmed: object = None
        self._must_retire = False

    def take_over(self, order: Order) -> bool:
        """Go on with an order that begins with the same warm-ups. False if its trace might then be wrong."""
        print(f"forked from a warm process. What that printed is in {self.order['log']}")
        self.order = order
        if self._tracer is None:
            return True
        self._tracer.scratch = Path(order["scratch"])
        return self._tracer.places.redeclare(order["places"]["declared"])

    def warm_up(self, phase: Callable[[str], None]) -> None:
        """Do the next warm-up."""
        warm_up = self.order["warm_ups"][self.done]
        gc.set_threshold(400_000)  # torch makes so many objects that collecting at the usual rate is slow
        with self._watching() if warm_up["traced"] else self._aside():
            if "function" in warm_up:
                self._warmed = _function(warm_up)(self._job(warm_up["params"], phase))
            else:
                _import(warm_up["imports"])
        self.done += 1

    def run(self, phase: Callable[[str], None]) -> Success:
        """Call the step's function, once the warm-ups are done."""
        module = self.order["function"]
        if module not in sys.modules:
            with self._aside(), _importing():
                importlib.import_module(module)
        job = self._job(self.order["params"], phase)
        with self._watching() if self.order["traced"] else contextlib.nullcontext():
            # Through JSON, so that facts that are not JSON fail the step, and not the worker.
            facts = json.loads(json.dumps(sys.modules[module].run(job)))
        tracer = self._made_tracer()
        if tracer.read_whole_environment:
            self._warn(_WHOLE_ENVIRONMENT)
        return {
            "kind": "success",
            "facts": facts,
            "observations": tracer.observations(json.dumps(job.params, ensure_ascii=False)),
            "warnings": list(dict.fromkeys(self.warnings)),
            "retire": self._must_retire,
        }

    def _job(self, params: Any, phase: Callable[[str], None]) -> Job[Any]:
        order = self.order
        return Job(
            params=params,
            inputs={name: Path(folder) for name, folder in order["inputs"].items()},
            out=Path(order["out"]),
            scratch=Path(order["scratch"]),
            context=order["context"],
            phase=phase,
            warn=self._warn,
            uses=self._made_tracer().imports.uses,
            warmed=self._warmed,
            retire=self._retire,
        )

    def _warn(self, text: str) -> None:
        print(f"warning: {text}")
        self.warnings.append(text)

    def _retire(self) -> None:
        self._must_retire = True

    def _made_tracer(self) -> Tracer:
        """The tracer, which is made on first use. It notes sys.path then, and importing torch may first add to that."""
        if self._tracer is None:
            this_python = Python(sys.executable, version="", platform="", path=list(sys.path))
            self._tracer = Tracer(Places(this_python, **self.order["places"]), Path(self.order["scratch"]))
        return self._tracer

    def _watching(self) -> contextlib.AbstractContextManager[None]:
        return self._made_tracer().watching(imports=self.order["isolated"])

    def _aside(self) -> contextlib.AbstractContextManager[None]:
        """A context for importing our own code. No module of the user's can shadow a library in it."""
        return self._tracer.imports.aside() if self._tracer else contextlib.nullcontext()


def _function(warm_up: WarmUp) -> Callable[[Job[Any]], object]:
    module, _, name = warm_up["function"].partition(":")
    function: Callable[[Job[Any]], object] = getattr(importlib.import_module(module), name)
    return function


def _import(modules: Sequence[str]) -> None:
    with _importing():
        for name in modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Keep the garbage collector from walking new modules over and over, now and later."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
