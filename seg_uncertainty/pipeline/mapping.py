"""Running a pipeline into a result folder. Each command that writes one brings its `Inspection`."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from seg_uncertainty.core.console import counted, note
from seg_uncertainty.core.errors import FilesFailedError, InputError
from seg_uncertainty.core.job import resumed_options
from seg_uncertainty.core.options.base import Options
from seg_uncertainty.core.options.results import ResultOptions
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.inference.predictor import Description
from seg_uncertainty.pipeline.inspection import Inspection
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.ranks import Ranks
from seg_uncertainty.pipeline.result_run import ResultRun
from seg_uncertainty.pipeline.self_teaching import SelfTeaching, forget_second_opinion
from seg_uncertainty.pipeline.writing import Writing
from seg_uncertainty.report.by_class import print_index, write_index
from seg_uncertainty.results.by_class import list_classes, problem_folders, result_folders
from seg_uncertainty.results.folder import PAGE, ResultFolder
from seg_uncertainty.results.reader import Results, open_results
from seg_uncertainty.results.records import Failure

OptionsT = TypeVar("OptionsT", bound=Options)


def as_resumed(options: OptionsT) -> OptionsT:
    """Where `--out` is unfinished, take its value for each option that was not given."""
    result = options.group(ResultOptions)
    if not result.overwrite:
        with suppress(InputError, OSError):  # what is wrong with the folder is reported when it is taken
            folder = ResultFolder(result_folders(result.out)[0])
            if folder.names(done=True):
                return resumed_options(options, folder.read_run().resume_with, every=True)
    return options


@dataclass(frozen=True)
class FolderJob:
    """A pipeline that has been tried out, and the items that it is to run on.

    Attributes:
        options: All those of the command, which run.json records.
        description: From `Pipeline.try_out`.
        warnings: Those of the run so far. More may be added.
        teaching: For a second opinion that learns from the items, once the folder is taken.
    """

    options: Options
    pipeline: Pipeline
    items: Sequence[Item]
    decoder: MaskDecoder | None
    description: Description | None
    inspection: Inspection
    warnings: dict[str, None]
    ranks: Ranks = Ranks()  # noqa: RUF009
    teaching: SelfTeaching | None = None


def map_folder(job: FolderJob) -> Results:
    """Do the items that the result folder lacks, sum up, and print the summary.

    Under torchrun every process samples and writes its share. The first also decides what there is to do,
    holds the folder's lock, and sums up.
    """
    options = job.options.group(ResultOptions)
    ranks = job.ranks
    classes = job.pipeline.source.classes
    out = options.out
    teaching = job.teaching if job.description else None
    runs = _result_runs(job, problem_folders(out, classes))
    with ExitStack() as locks:
        if ranks.first:
            list_classes(out, classes, options.overwrite)
            for run in runs:
                locks.enter_context(run.checked(job.items))
            if teaching:
                teaching.fit(job.items, resumes=any(run.resumes for run in runs))
            for run in runs:
                run.start()
            (out / PAGE).unlink(missing_ok=True)
            if teaching:
                teaching.save()
            elif options.overwrite:
                forget_second_opinion(out)
        try:
            pending = ranks.from_first(_pending(job.items, runs) if ranks.first else None)
            if not (out / "run.json").exists():
                raise InputError(f"process {ranks.index} cannot see {out}; all nodes must share it")
            writing = Writing(job.pipeline, job.decoder, runs, ranks.share(pending))
            if teaching:
                teaching.attach(writers=ranks.count * writing.workers)
            shares = ranks.gather(writing.run(ranks, job.warnings))
            if not ranks.first:
                return open_results(out)
            _sum_up(job, runs, {name: reason for share in shares for name, reason in share.items()})
            if teaching:
                teaching.finish()
            results = open_results(out)
            if results.by_class:
                write_index(results)
        except BaseException as error:
            again = "again without --overwrite" if options.overwrite else "again"
            error.add_note(f"finished images are kept in {out}: run the command {again} to resume")
            raise
    if results.by_class:
        print_index(results, out)
    else:
        job.inspection.print_summary(results, out)
    return results


def check_none_failed(results: Results, inputs: int, out: Path) -> None:
    if failed := next(iter(results.by_class.values()), results).run_record.failed:
        share = f"{len(failed):,} of {counted(inputs, 'image')}"
        raise FilesFailedError(f"{share} failed; {out / 'run.json'} lists them")


def _result_runs(job: FolderJob, folders: Sequence[Path]) -> list[ResultRun]:
    """One for each folder, and for each of the pipeline's calibrations."""
    pipeline, decoder = job.pipeline, job.decoder
    identity = pipeline.identity | {"masks": decoder.to_json() if decoder else None}
    for other in job.ranks.gather(identity):
        if differing := [name for name in identity if other[name] != identity[name]]:
            raise InputError(f"the processes differ in {', '.join(differing)}; give all the same command")
    labels = decoder or pipeline.source
    return [
        ResultRun(
            job.options,
            folder,
            identity=identity | ({} if problem.index is None else {"output_index": problem.index}),
            classes=problem.classes,
            ignore_index=problem.void_id(labels.ignore),
            maps=job.description.maps if job.description else (),
            inspection=job.inspection,
            device=pipeline.runs_on.type,
            code=pipeline.source.code,
            held_out=calibration.held_out if calibration else None,
        )
        for problem, folder, calibration in zip(
            labels.classes.problems, folders, pipeline.calibrations, strict=True
        )
    ]


def _pending(items: Sequence[Item], runs: Sequence[ResultRun]) -> list[Item]:
    names = {item.name for run in runs for item in run.pending(items)}
    if len(names) < len(items):
        note(f"resuming: {len(items) - len(names):,} of {counted(len(items), 'image')} already done")
    return [item for item in items if item.name in names]


def _sum_up(job: FolderJob, runs: Sequence[ResultRun], reasons: dict[str, str]) -> None:
    items = job.items
    failed = [
        Failure(file=str(item.image), error=reasons[item.name]) for item in items if item.name in reasons
    ]
    for run in runs:
        run.finish(
            items,
            failed=failed,
            warnings=job.warnings,
            sampling=job.pipeline.source.predictor.record() if job.description else None,
            processes=job.ranks.count,
        )
