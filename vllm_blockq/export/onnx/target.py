"""A folder that onnxruntime-genai runs on a CPU."""

import io
import re
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import onnx_ir as ir
import torch
from onnxruntime_genai.models.builder import add_special_token_ids
from transformers import AutoTokenizer

from vllm_blockq.checkpoint.folder import CONFIG, write_json
from vllm_blockq.checkpoint.places import is_constant
from vllm_blockq.convert.output.companions import has_tokenizer
from vllm_blockq.export.contents import Contents
from vllm_blockq.export.growth import Growth
from vllm_blockq.export.onnx.families import builder_config, family_of
from vllm_blockq.export.onnx.graph import Rows, build_graph
from vllm_blockq.export.onnx.weights import Weights, format_in_onnx
from vllm_blockq.export.target import Target

GRAPH = "model.onnx"
_DATA = f"{GRAPH}.data"
_ROPE_TABLE = re.compile("(cos|sin)_cache")
_OF_ROPE = "The graph holds RoPE's factors for every position."
_IN_FLOAT32 = "Scales and other floats are float32, which the runtime's CPU provider computes in."


class Onnx(Target):
    library = "onnxruntime-genai"
    usage = (
        "On a CPU, with this folder as `PATH`:\n\n"
        '```python\nimport onnxruntime_genai\n\nmodel = onnxruntime_genai.Model("PATH")\n```'
    )

    def __init__(self, contents: Contents, trust_remote_code: bool) -> None:
        self._contents, self._family = contents, family_of(contents.model)
        self._trust_remote_code = trust_remote_code
        self.growth, self.limits = Growth(), []
        if contents.model.config.get_text_config() is not contents.model.config:
            self.limits.append("The export holds only the language model, and takes only text.")
        if not all(name in contents.places or is_constant(name) for name in contents.sizes):
            self.limits.append("It lacks what only a draft uses, such as MTP layers.")

    def write(self, folder: Path) -> int:
        write_json(folder / CONFIG, self._contents.config)
        try:
            with redirect_stdout(io.StringIO()), torch.no_grad():  # the builder prints each step
                model, wanted = self._build(folder)
        except NotImplementedError as error:
            raise ValueError(
                f"onnxruntime-genai's builder refuses {self._contents.name}: {error} "
                "Export it with --format compressed-tensors."
            ) from None
        weights = Weights(model.graph, self._contents)
        for initializer, rows in wanted.items():
            weights.put(initializer, rows)
        model.graph.sort()
        ir.save(model, folder / GRAPH, external_data=_DATA, size_threshold_bytes=0)
        shutil.copymode(folder / CONFIG, folder / _DATA)  # it began as a private temporary file
        self._note_growth(weights.sizes(), model.graph)
        return (folder / _DATA).stat().st_size

    def _build(self, folder: Path) -> tuple[ir.Model, dict[str, Rows]]:
        """Make the graph, and write genai_config.json and the tokenizer as the runtime reads it."""
        config, remote = builder_config(self._contents.model), self._trust_remote_code
        config._name_or_path = str(folder)  # where the builder reads, and so never on the hub
        options = {"hf_token": False, "hf_remote": remote}
        builder, wanted = build_graph(self._contents, self._family, config, options)
        if has_tokenizer(folder):
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=remote)
            add_special_token_ids(config, tokenizer)
            builder.save_processing(str(folder), {}, str(folder))
        builder.make_genai_config(config, {}, str(folder))
        builder.stamp_build_metadata(builder.model)
        return builder.model, wanted

    def _note_growth(self, sizes: dict[str, int], graph: ir.Graph) -> None:
        for name, size in sizes.items():
            if size > (before := self._contents.sizes[name]):
                self.growth.add(name, self._cause(name), before, size)
        for each in (graph, *graph.subgraphs()):
            for name, value in each.initializers.items():
                if value.const_value is not None and _ROPE_TABLE.match(name):
                    self.growth.add(name, _OF_ROPE, 0, value.const_value.nbytes)

    def _cause(self, name: str) -> str:
        module = self._contents.checkpoint.modules.get(name)
        if module and (new := format_in_onnx(module.format)) != module.format:
            return f"Widened to {new.bits} bits, as the operators take only integers of 2, 4 and 8."
        return _IN_FLOAT32
