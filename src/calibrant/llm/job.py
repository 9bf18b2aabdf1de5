"""`quantize_checkpoint`: one run of `quantize` for GGUF or compressed-tensors."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from calibrant.core.recipes.settings import AUTO, DYNAMIC, NONE, NVFP4
from calibrant.core.stats import GramStats
from calibrant.data import Data, describe_reading
from calibrant.data.pictures import has_images
from calibrant.errors import CalibrantError, some_names, warn
from calibrant.evaluate.budget import Budget, BudgetOutcome
from calibrant.evaluate.comparison import Comparison
from calibrant.evaluate.publishing import public_figures
from calibrant.flow.overwriting import protect_inputs
from calibrant.flow.result import Result, place_for
from calibrant.hub import ModelFolder, check_output_folder, find_folder
from calibrant.hub.companions import check_links
from calibrant.llm import texts
from calibrant.llm.checkpoint.device import Device
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.model import CheckpointModel
from calibrant.llm.choosing import Mix, choose_mix, needs_sensitivities, size_limit
from calibrant.llm.container import Container
from calibrant.llm.forecast import Workload, announce_cost
from calibrant.llm.outcome import CheckpointPlan, WrittenOutput, matrix_plans, unmeasured
from calibrant.llm.prompts import can_generate
from calibrant.llm.request import CheckpointJob, TypeRequest, are_excluded, check_experts_are_packed, requests_for
from calibrant.llm.rounding import Rounder
from calibrant.llm.solving import ForInputs
from calibrant.llm.verification import with_accuracy
from calibrant.llm.work import FORMAT_VERSION, WorkFolder, working_on
from calibrant.support.files import PathLike, atomic_write, check_outputs
from calibrant.version import __version__


def quantize_checkpoint(
    job: CheckpointJob, model: Any, data: Data | None, evaluation: Data | None, output: PathLike | None, resume: bool
) -> Result:
    """Whatever can be refused is refused before the first weight is solved.

    Args:
        job: The format, the settings and the size.
        model: A checkpoint's folder, or its name on the Hub.
        data: Text to calibrate on. Without it, the model generates some.
        evaluation: Text to verify on. Without it, some is held out.
        output: Where to write the model. Without it, it waits in a temporary folder for `Result.save`.
        resume: Warn if there is no killed run for this output. One that is there goes on in any case.
    """
    if resume and output is None:
        raise CalibrantError("There is nothing to resume from. Pass output= with the path that the earlier run had.")
    if not isinstance(model, str | os.PathLike | ModelFolder):
        raise CalibrantError(
            f"The target {job.target.name} is written from a checkpoint's files, not from a {type(model).__name__}. "
            "Give the checkpoint's folder or Hub name; `save_pretrained` writes such a folder."
        )
    device = Device.named(job.device, job.workers)
    files = CheckpointFiles(find_folder(model, checkpoint=True))
    check_links(files.folder)
    inputs = [*files.folder.files, *job.protected]
    temporary = None if output else tempfile.TemporaryDirectory(prefix="calibrant-", ignore_cleanup_errors=True)
    path = Path(temporary.name, "model") if temporary else Path(output or "").absolute()
    _check_output(job, path, inputs)

    given = _Given.of(job, files, device, data, evaluation)
    with device.working(), working_on(path, given.digest, resume) as work:
        run = _CheckedJob.of(given, work)
        plan, comparison = run.solve(work)
        path = place_for(path, comparison)
        protect_inputs([path], inputs)
        run.deliver(work, plan, comparison, path)
    for message in comparison.warnings:
        warn(message)
    summaries = [describe_reading(each, texts.SPECS) for each in (given.data, given.evaluation) if each]
    read = [summary for summary in summaries if summary is not None]
    budget_met = True if job.max_bytes else None
    result = Result(
        plan,
        None,
        comparison,
        budget_met,
        WrittenOutput(path, temporary),
        inputs,
        read,
        loader=run.container.loader(plan.types),
    )
    return replace(result, saved_path=Path(output).with_name(path.name)) if output else result


@dataclass(frozen=True)
class _Given:
    """A job's model and text."""

    job: CheckpointJob
    model: CheckpointModel
    data: Data | None
    evaluation: Data | None
    texts: texts.Texts

    @classmethod
    def of(
        cls, job: CheckpointJob, files: CheckpointFiles, device: Device, data: Data | None, evaluation: Data | None
    ) -> _Given:
        if files.takes_images and (has_images(data) or has_images(evaluation)):
            files = files.with_vision()
        model = CheckpointModel(job.target.arranged(files, partial(are_excluded, job.rules)), device)
        data = texts.completed(data, model)
        evaluation = texts.completed(evaluation, model)
        texts.check_text_can_be_had(model, data)
        if evaluation and not job.verify:
            raise CalibrantError("--eval-data is only used to verify. Leave out either it or --no-verify.")
        given = texts.given_texts(model, data, hold_out=job.verify and evaluation is None)
        if evaluation:
            given = replace(given, held_out=list(texts.windows_of(evaluation, model)))
        return cls(job, model, data, evaluation, given)

    @property
    def digest(self) -> str:
        """Of all that the written weights depend on."""
        job = self.job
        windows = [window.record.digest for window in self.texts.calibration]
        template = job.template and job.template.stat().st_size  # its values must be the checkpoint's
        settings = [job.target.name, job.rules.to_document(), job.max_bytes, template, self.holds_out_generated]
        described = json.dumps([__version__, FORMAT_VERSION, self.model.files.fingerprint, settings, windows])
        return xxhash.xxh3_128_hexdigest(described.encode())

    @property
    def holds_out_generated(self) -> bool:
        """Whether the user gave no plain text to report on."""
        has_only_images = bool(self.texts.held_out) and all(map(texts.images_of, self.texts.held_out))
        return self.job.verify and ((self.data is None and self.evaluation is None) or has_only_images)


@dataclass(frozen=True)
class _CheckedJob:
    """A job that has passed every check that comes before the work."""

    job: CheckpointJob
    model: CheckpointModel
    container: Container
    requests: Sequence[TypeRequest]
    limit: int  # of the file's bytes
    given: texts.Texts
    holds_out_generated: bool

    @classmethod
    def of(cls, given: _Given, work: WorkFolder) -> _CheckedJob:
        job, files = given.job, given.model.files
        settings = job.rules.defaults
        container = job.target.container_for(
            files, settings.activations, settings.block_size, job.template, work.template
        )
        if job.verify and (template := job.template or work.template).exists():
            job.target.check_template(template)
        requests = requests_for(job, container, files.stored_as)
        check_experts_are_packed(job, container, files.shapes)
        limit = size_limit(container, requests, job.max_bytes)
        return cls(job, given.model, container, requests, limit, given.texts, given.holds_out_generated)

    def solve(self, work: WorkFolder) -> tuple[CheckpointPlan, Comparison]:
        """The model is written into the work folder and verified there, before it may replace anything."""
        announce_cost(self.model, self._workload, work)
        generated = work.once("generated", self._generate)
        all_texts = texts.with_generated(self.given, list(generated.values()), self.holds_out_generated)
        mix = _mix_from(work.once("mix", lambda: _as_arrays(self._choose(all_texts, work))))
        Rounder(self.model, self.container, mix, work, self._for_inputs).round_all(all_texts.calibration)
        if self.job.verify:
            self.container.finish(work.shards, mix.types, work.draft)
        comparison = self._measure(mix.types, all_texts, work)

        matrices = matrix_plans(self.container, mix.types, self._reasons(mix.types), self._rounds_inputs)
        recipe = self.job.rules.to_document()
        plan = CheckpointPlan(self.model.files.fingerprint, self.job.target.name, recipe, matrices)
        return plan, comparison

    def deliver(self, work: WorkFolder, plan: CheckpointPlan, comparison: Comparison, path: Path) -> None:
        if self.job.verify and work.draft.is_file():
            with atomic_write(path) as temporary:
                shutil.move(work.draft, temporary)
            return
        shutil.rmtree(work.draft, ignore_errors=True)  # a folder is written again, with the figures in its card
        self.container.finish(work.shards, plan.types, path, public_figures(comparison))

    @property
    def _rounds_inputs(self) -> bool:
        return self.job.rules.defaults.activations not in (AUTO, NONE)

    @property
    def _remedy(self) -> str:
        if self._rounds_inputs:
            return "Rerun without --activations, or with wider --weights."
        return f"Rerun with {'a larger --max-size' if self.job.max_bytes else 'wider --weights'}."

    @property
    def _for_inputs(self) -> ForInputs:
        """Floats are as precise in a small channel as in a large one, so only integers gain from smoothing."""
        settings = self.job.rules.defaults
        return ForInputs(
            settings.smoothing and settings.activations in ("int8", DYNAMIC), settings.activations == NVFP4
        )

    @property
    def _rounds_weights(self) -> bool:
        return any(request.types[0] != self.container.float_type for request in self.requests)

    @property
    def _tokens_to_generate(self) -> int:
        return texts.tokens_to_generate(self.model, self.given) if self._rounds_weights else 0

    @property
    def _workload(self) -> Workload:
        rounded = [each for each in self.requests if each.types[0] != self.container.float_type]
        widest = {slot.name: request.types[-1] for request in self.requests for slot in request.slots}
        generated = self._tokens_to_generate if can_generate(self.model) else 0
        return Workload(
            slots=[slot for request in rounded for slot in request.slots],
            walked_tokens=texts.token_count(self.given.calibration) + generated,
            generated_tokens=generated,
            verified_tokens=texts.tokens_to_verify(self.given) if self.job.verify else 0,
            weighs=needs_sensitivities(self.requests),
            output_bytes=min(self.limit, self.container.size(widest)),
            is_copied=self.job.verify and self.job.target.simulation is not None,
        )

    def _reasons(self, types: Mapping[str, str]) -> dict[str, str]:
        reasons = {slot.name: request.reason for request in self.requests for slot in request.slots}
        return reasons | {name: f"{reasons[name]}; rounded without data" for name in self._unreached(types)}

    def _unreached(self, types: Mapping[str, str]) -> list[str]:
        """The rounded matrices that the walk does not come to."""
        slots = self.container.slots.values()
        rounded = [slot for slot in slots if types[slot.name] != self.container.float_type]
        reached = {*self.model.reached_weights, self.model.weight_name(self.model.embedding)} if rounded else set()
        return [slot.name for slot in rounded if slot.name not in reached]

    def _generate(self) -> dict[str, np.ndarray]:
        windows = texts.generate(self.model, self._tokens_to_generate, self.holds_out_generated)
        return {str(index): tokens for index, tokens in enumerate(windows)}

    def _choose(self, all_texts: texts.Texts, work: WorkFolder) -> Mix:
        windows = all_texts.calibration
        return choose_mix(self.model, self.container, self.requests, windows, self.limit, work.keep_row_feedback)

    def _measure(self, types: Mapping[str, str], all_texts: texts.Texts, work: WorkFolder) -> Comparison:
        job = self.job
        comparison = unmeasured(self.model.files, job.target.name, self.container, types, self._reasons(types))
        if self._rounds_weights:
            comparison = comparison.with_fact("calibration", texts.describe(self.given, all_texts))
        if unreached := self._unreached(types):
            comparison = comparison.with_fact("calibration", f"Rounded without data: {some_names(unreached, 1)}.")
        if job.max_bytes:
            comparison = replace(comparison, budget=BudgetOutcome(str(Budget(max_bytes=job.max_bytes)), met=True))
        if not job.verify:
            return comparison
        windows, role, mostly_seen = texts.to_report_on(all_texts)
        comparison = replace(comparison, runtime=job.target.simulation, remedy=self._remedy)
        with job.target.serving(work.draft, work.scratch, self.model.device.threads) as server:
            comparison = with_accuracy(comparison, self.model, windows, self.container.open(work.draft), server)
        return comparison.with_role(role, mostly_seen)


def _check_output(job: CheckpointJob, path: Path, inputs: Sequence[Path]) -> None:
    protect_inputs([path], inputs)
    if job.target.is_folder:
        check_output_folder(path)
    else:
        check_outputs([path], inputs)


def _as_arrays(mix: Mix) -> dict[str, np.ndarray]:
    arrays = {"names": np.array(list(mix.types)), "types": np.array(list(mix.types.values()))}
    if mix.embedding_hessian:
        arrays |= {"count": np.array(mix.embedding_hessian.count), "gram": mix.embedding_hessian.gram}
    return arrays


def _mix_from(arrays: Mapping[str, np.ndarray]) -> Mix:
    types = dict(zip(arrays["names"].tolist(), arrays["types"].tolist(), strict=True))
    return Mix(types, GramStats(int(arrays["count"]), arrays["gram"]) if "gram" in arrays else None)
