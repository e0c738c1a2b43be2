"""Run every reproduced experiment and write reproduction.md with its figures."""

from __future__ import annotations

from collections.abc import Sequence

from experiments.paper import (
    communication_time,
    drift_correction,
    group_count,
    grouping,
    participation,
    real_processes,
    sandwich,
    speed_up,
    three_levels,
    tightness,
)
from experiments.paper.study import Study, open_study

EXPERIMENTS = (
    sandwich,
    group_count,
    grouping,
    three_levels,
    participation,
    drift_correction,
    speed_up,
    communication_time,
    real_processes,
    tightness,
)


def introduction(study: Study) -> str:
    run = study.run()
    model = "VGG-11" if study.data_name == "CIFAR-10" else "a perceptron with 64 hidden units"
    return f"""# The experiments, reproduced

These test the claims of Wang, Wang, Chen and Ji, *Demystifying Why Local Aggregation Helps* (AAAI
2022), on the [simulator](simulator.md). `make reproduce` writes this page and its figures, as PNG
and PDF, to `results/`. It keeps each finished run in `results/runs/` and carries on from there;
delete that folder to start afresh. Each experiment also runs alone, and takes `--quick`.

The data here is {study.data_name}. Unless a section says otherwise, {study.workers} workers with
one class each train {model} by SGD, at learning rate {run.lr} and batch {run.batch},
for {run.steps:,} steps. Bands and ± are 95% Student's t intervals over {study.seeds} seeds.
Verdicts are computed, from differences paired by seed. Where a difference's interval contains
zero, the verdict gives its two ends, which bound the effect.

`--data FOLDER` (`make reproduce ARGS="--data FOLDER"`) names Fashion-MNIST's IDX files (Zalando,
MIT licence). Without it, Debian's `dataset-fashion-mnist` is used, or else scikit-learn's digits. A
folder of CIFAR-10's binary files selects the paper's own set-up: VGG-11, 10 workers, I=10, G=50.
That wants `--device cuda` and more `--steps`, and has been tested only on a small generated file.
"""


def main(argv: Sequence[str] | None = None) -> None:
    with open_study(__doc__, argv) as study:
        sections = [introduction(study)]
        for number, module in enumerate(EXPERIMENTS, 1):
            finding = module.experiment(study)
            print(f"[{number}/{len(EXPERIMENTS)}] {finding.title}: {finding.verdict}", flush=True)
            sections.append(finding.markdown())
        page = study.out / "reproduction.md"
        page.write_text("\n".join(sections), encoding="utf-8")
        print(f"Wrote {page}")
