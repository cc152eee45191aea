"""The runtimes of a language model, as a script for `worker_main`.

With `ai_edge_litert` it calls the signatures as LiteRT-LM would, and so can give whole rows of logits. With
`litert_lm` it is that runtime itself, which takes and gives text.

On the CPU both use XNNPACK's weight cache, as LiteRT-LM does in an app, and write it beside the model. Without it each
signature would have its own packed copy of the weights.
"""

import importlib
import importlib.metadata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


class _Signatures:
    def __init__(self, path: str) -> None:
        api = importlib.import_module("ai_edge_litert.compiled_model")
        options = api.Options(api.HardwareAccelerator.CPU)
        options.cpu_options.num_threads = 1
        options.cpu_options.xnnpack_weight_cache_path = f"{path}.packed"
        self.model = api.CompiledModel.from_file(path, options=options)

    def run(self, _: list[Any], request: dict[str, Any]) -> tuple[list[Any], Any]:
        """Each call is a signature, its number of tokens, and the tokens, which may be fewer."""
        model, rows, start, logits = self.model, request["rows"], 0, []
        cache: dict[str, Any] = {}
        for key, length, tokens in request["calls"]:
            positions = np.zeros(length, np.int32)
            positions[: len(tokens)] = range(start, start := start + len(tokens))
            arrays = {
                "tokens": np.pad(np.array([tokens], np.int32), [(0, 0), (0, length - len(tokens))]),
                "input_pos": positions,
                "mask": (np.arange(rows) <= positions[:, None])[None, None],
            }
            for name, details in (inputs := model.get_input_tensor_details(key)).items():
                shape = list(arrays[name].shape) if name in arrays else request["cache"][name]
                if request["resize"]:
                    model.resize_input_tensor_by_name(key, name, shape)
                if name not in arrays and name not in cache:
                    cache[name] = model.create_input_buffer_by_name(key, name)
                    cache[name].write(np.zeros(shape, details["dtype"]))
            given = {name: model.create_input_buffer_by_name(key, name) for name in arrays if name in inputs}
            for name, buffer in given.items():
                buffer.write(arrays[name])
            taken = {"logits": model.create_output_buffer_by_name(key, "logits")} if key == "decode" else {}
            model.run_by_name(key, given | cache, taken | cache)
            logits += [buffer.read(request["vocabulary"], np.float32) for buffer in taken.values()]
        return [np.stack(logits)], {}


class _Engine:
    def __init__(self, path: str, mode: str) -> None:
        """`mode` is the back end, and may ask for float16 in place of the precision that the bundle prefers."""
        self.api = api = importlib.import_module("litert_lm")
        self.engine = api.Engine(
            path,
            backend=api.Backend.GPU() if "gpu" in mode else api.Backend.CPU(thread_count=1),
            activation_data_type=api.ActivationDataType.FLOAT16 if "float16" in mode else None,
            cache_dir=":nocache" if "gpu" in mode else str(Path(path).parent),
            enable_benchmark=True,
        )

    def run(self, _: list[Any], request: dict[str, Any]) -> tuple[list[Any], Any]:
        greedy = self.api.SamplerConfig(top_k=1)
        if "questions" in request:
            given = {"messages": request["history"], "extra_context": request["context"], "sampler_config": greedy}
            with self.engine.create_conversation(max_output_tokens=request["most"], **given) as talk:
                return [], {"turns": list(self._turns(talk, request["questions"], request["room"]))}
        with self.engine.create_session(apply_prompt_template=False, sampler_config=greedy) as session:
            session.run_prefill(request["opening"])
            return [], {"scores": session.run_text_scoring([request["rest"]]).token_scores[0]}

    def _turns(self, talk: Any, questions: list[str], room: int) -> Iterator[dict[str, Any]]:
        """What each question is rendered as. It is sent too, unless the conversation would exceed `room` tokens."""
        for question in questions:
            text = talk.render_message_to_string(question)  # empty if the template fails
            turn = {"text": text, "tokens": self.engine.tokenize(text) if text else []}
            if not text or talk.token_count + len(turn["tokens"]) > room:
                yield turn
                return
            answer = "".join(part.get("text", "") for part in talk.send_message(question).get("content", []))
            yield turn | {"answer": answer, "read": talk.get_benchmark_info().last_prefill_token_count}


def start(package: str) -> str:
    importlib.import_module(package)
    return importlib.metadata.version("litert-lm-api" if package == "litert_lm" else package)


def load(package: str, request: dict[str, Any]) -> Any:
    path = request["model"]
    return _Engine(path, request.get("mode", "cpu")) if package == "litert_lm" else _Signatures(path)
