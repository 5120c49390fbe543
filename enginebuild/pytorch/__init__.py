"""PyTorch models in workers: loading, calling and exporting them.

Only this package and steps/export.py import torch.
"""

import contextlib
from typing import Any
from unittest import mock

import torch

from enginebuild.accuracy.cases import Arrays
from enginebuild.common import usercode
from enginebuild.common.contracts import ReferenceParams, TorchModel
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.pytorch import adjustments, call, detectors, loading


class Runner:
    """The source model as a function of arrays. It runs on the GPU if the step was given one and the model can."""

    def __init__(self, description: TorchModel, job: Job[ReferenceParams], hold_noise: bool = False) -> None:
        loaded = loading.load(description, job)
        if loaded.threads:
            # In a fork, the first such call renews torch's thread pool. If OpenMP's threads made it, they would race.
            torch.set_num_threads(loaded.threads)
        module = detectors.for_reference(loaded.module, description)
        self._flat = call.Flat(module, description)
        self._names = [each["name"] for each in job.params["signature"]["inputs"]]
        self._flat.bind(self._names)
        self.omitted_arguments = self._flat.omitted_arguments()
        self._hold_noise = hold_noise
        torch.backends.cudnn.allow_tf32 = False
        self._on_gpu = bool(job.context.get("use_gpu")) and torch.cuda.is_available()
        self._original_device = self._flat.device

    def __call__(self, arrays: Arrays) -> Arrays:
        with adjustments.without_fast_path(), contextlib.ExitStack() as stack:
            if self._hold_noise:
                from enginebuild.pytorch import noise  # it imports onnx, which `init` must do without

                stack.enter_context(noise.Held())
            return self._run(arrays)

    def attends_to_nothing(self, arrays: Arrays) -> bool:
        """Whether a mask hides every key from some query. torch then gives zeros, and its exporter the keys' mean."""
        attention = torch.nn.functional.scaled_dot_product_attention
        has_empty_row = []

        def watched(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
            if attn_mask is not None and attn_mask.dtype == torch.bool:
                has_empty_row.append(not attn_mask.any(-1).all())
            return attention(query, key, value, attn_mask, *args, **kwargs)

        with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", watched):
            self(arrays)
        return any(has_empty_row)

    def _run(self, arrays: Arrays) -> Arrays:
        given = [arrays[name] for name in self._names]
        if self._on_gpu:
            try:
                self._flat.to("cuda")
                return self._flat.run(given)
            except (RuntimeError, TypeError) as error:
                print(f"the model does not run on the GPU, so it runs where it was made: {error}")
                self._on_gpu = False
                self._flat.to(self._original_device)
        try:
            return self._flat.run(given)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            if "memory" in str(error):
                raise  # the step is tried again with nothing beside it
            shapes = ", ".join(f"{name} {list(arrays[name].shape)}" for name in self._names)
            advice = "If it can't take that size, change `profiles`."
            lines = [f"the source model fails on {shapes}: {error}", advice, usercode.own_traceback(error)]
            raise StepError("\n".join(lines).rstrip()) from error
