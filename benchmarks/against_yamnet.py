"""against_yamnet.py TFLITE [CLIP_COUNT]: compare the run time of `predict` with that of a script that runs YAMNet.

The script requires `pip install ai-edge-litert`.
"""

import sys
from functools import partial
from itertools import product

import inputs
from measure import compile_package, measure_asctool, measure_baseline, print_heading, print_row

compile_package()
tflite_path = sys.argv[1]
clip_count = int(sys.argv[2]) if len(sys.argv) > 2 else 600
clip_directory = inputs.make_clips(clip_count)
measure_predict = partial(measure_asctool, "predict", clip_directory)
model_jobs = {
    "`builtin`": measure_predict,
    "`tut2016`": partial(measure_predict, "-m", "tut2016"),
    "`builtin --tagger yamnet`": partial(measure_predict, "--tagger", tflite_path),
}
baseline_jobs = {
    "YAMNet, patches with 50% overlap": partial(measure_baseline, "yamnet", clip_directory, tflite_path, 0.48),
    "YAMNet, patches without overlap": partial(measure_baseline, "yamnet", clip_directory, tflite_path, 0.975),
}
jobs = {"`builtin --tagger builtin`": partial(measure_predict, "--tagger", "builtin")} | model_jobs | baseline_jobs
# The jobs are interleaved, so that a temporary slowdown of the machine does not affect all runs of one job.
rounds = [{name: job() for name, job in jobs.items()} for _ in range(2)]
fastest = {name: min((results[name] for results in rounds), key=lambda result: result.elapsed_s) for name in jobs}
cpu_s = {name: min(results[name].cpu_s for results in rounds) for name in jobs}
comparisons = [*product(model_jobs, baseline_jobs), ("`builtin --tagger builtin`", "`builtin`")]

print_heading("`predict` compared with YAMNet in LiteRT")
for job, baseline in comparisons:
    print_row(f"{job}, {clip_count} clips", fastest[job], baseline, fastest[baseline])
print("\n| Job | CPU time | Baseline | Baseline CPU time | Ratio |\n|---|---|---|---|---|")
for job, baseline in comparisons:
    print(f"| {job} | {cpu_s[job]:.3g} s | {baseline} | {cpu_s[baseline]:.3g} s | {cpu_s[job] / cpu_s[baseline]:.2f} |")
