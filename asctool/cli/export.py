"""The `asctool export` command."""

from typing import Annotated

from asctool.cli.program import options
from asctool.text_layout import format_table

_TITLE_BY_METRIC = {
    "parameters": "Parameters",
    "parameter_bytes": "Parameter size (bytes)",
    "file_bytes": "File size (bytes)",
    "macs_per_second": "MACs for a 1 s clip",
}
_VERDICTS = {True: "within the limits", False: "over the limits", None: "none, because the MACs are unknown"}


def run_export(
    model: Annotated[str, options.define_argument("MODEL", "A model file, a directory with one model, or `builtin`.")],
    output: Annotated[str, options.define_option("-o", "--output", metavar="FILE.onnx", help="The output file.")],
    int8: Annotated[
        bool, options.define_option("--int8", help="Quantize the weights and the convolutions to 8 bits.")
    ] = False,
    store: Annotated[
        str | None,
        options.define_option(
            "--store", metavar="STORE", help="Calibration data for --int8. Default: the model's training store."
        ),
    ] = None,
    sample_rate: Annotated[
        int | None,
        options.define_option(
            "--sample-rate",
            metavar="HZ",
            help="The input's sample rate, which the graph converts. Default: the model's.",
        ),
    ] = None,
    class_map: options.ClassMap = None,
    dcase: Annotated[
        bool, options.define_option("--dcase", help="Check the model against DCASE's low-complexity limits.")
    ] = False,
    force: options.Force = False,
) -> None:
    """Export a model as one ONNX file with waveform input.

    \b
    Example:
      asctool export model/ -o scene.onnx --int8 --store feats/
    """
    from asctool.exporting.complexity import DCASE_LIMITS
    from asctool.stages.export import export

    table = export(
        model, output, int8=int8, store=store, sample_rate=sample_rate, class_map=class_map, dcase=dcase, force=force
    )
    metrics = table.to_pylist()[0]
    rows = [["", "This model", *(["DCASE limit"] if dcase else [])]]
    for key, title in _TITLE_BY_METRIC.items():
        rows.append([title, "unknown" if metrics[key] is None else f"{metrics[key]:,}"])
        if dcase:
            rows[-1].append(f"{DCASE_LIMITS[key]:,}" if key in DCASE_LIMITS else "")
    print(format_table(rows), f"Maximum difference from the output of predict: {metrics['difference']:.1e}", sep="\n")
    if dcase:
        print(f"DCASE verdict: {_VERDICTS[metrics['within_dcase_limits']]}")
