"""`blockq export`."""

from typing import Annotated, Literal

from typer import Argument, Option


def export(
    path: Annotated[str, Argument(help="A blockq checkpoint: a folder, or a name on the hub.")],
    out_dir: Annotated[str, Argument(help="The folder to write the export to.")],
    format: Annotated[
        Literal["onnx", "compressed-tensors"],
        Option(help="For onnxruntime-genai, or for vLLM without blockq."),
    ],
    cpu: Annotated[
        bool, Option("--cpu", help="Store as floats what vLLM serves only on a GPU.")
    ] = False,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an export in OUT_DIR.")] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own Python code, if it has to.")
    ] = False,
) -> None:
    """Write a checkpoint's very weights in a format that runs without blockq."""
    from vllm_blockq.api.progress import progress_bar
    from vllm_blockq.export.driver import export_checkpoint
    from vllm_blockq.export.growth import in_units

    with progress_bar("Exporting") as advance:
        result = export_checkpoint(
            path,
            out_dir,
            format,
            cpu=cpu,
            revision=revision,
            overwrite=overwrite,
            trust_remote_code=trust_remote_code,
            on_progress=advance,
        )
    print(
        f"Wrote {result.folder}. Its tensors take {in_units(result.bytes_after)}, and the "
        f"checkpoint's {in_units(result.bytes_before)}.",
        "What grew:" if result.growth else "No module was widened.",
    )
    for line in result.growth:
        print("-", line)
    for line in result.limits:
        print(line)
