"""Building `Source`, `Options` and `Verification` from what the user gave, as flags or as keywords.

What the user gave is a *request*: a mapping from the keywords of `flags.py` to values. The command line
passes its parsed arguments as they are, and the API its keywords. So a value may be text as it was typed,
such as `["ids=int64"]`, or the Python value, such as `{"ids": "int64"}`. A keyword that is missing or None
has its default.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from flow2onnx.errors import UsageError
from flow2onnx.options import (
    DEFAULT_MIN_SNR,
    DEFAULT_OPSET,
    FLOAT32,
    OUR_METADATA,
    TEXT_GENERATION,
    Options,
    Precision,
    Renaming,
    SampleInputs,
    Source,
    Verification,
)
from flow2onnx.options.flags import NOT_FOR_TEXT_GENERATION
from flow2onnx.options.target_python import target_python

Request: TypeAlias = Mapping[str, Any]

_LARGEST_METADATA = 2**26  # bytes, of one file


def build_source(path: str | os.PathLike[str], format: str | None, request: Request) -> Source:
    """Return what to read of the model at `path`. Without a `format`, it is detected later."""
    return Source(
        path=Path(path),
        format=format,
        tags=None if request.get("tag") is None else as_list(request["tag"]),
        signature=",".join(as_list(request.get("signature_def"))) or None,
        concrete_function=request.get("concrete_function"),
        inputs=as_list(request.get("inputs")) or None,
        outputs=as_list(request.get("outputs")) or None,
        ignore_default=as_list(request.get("ignore_default")),
        use_default=as_list(request.get("use_default")),
        dequantize=bool(request.get("dequantize")),
        output_keys=bool(request.get("output_keys")),
        image_converter=bool(request.get("image_converter")),
        task=_task(request),
        plugins=as_list(request.get("plugin")),
        trust_code=bool(request.get("trust_code")),
        op_libraries=_op_libraries(request),
    )


def _task(request: Request) -> str | None:
    """Return the task, and refuse the flags that cannot go with it."""
    task: str | None = request.get("task")
    if task is None:
        return None
    if task != TEXT_GENERATION:
        raise UsageError(f"there is no task {task!r}: choose {TEXT_GENERATION}, or leave out --task")
    for flag in NOT_FOR_TEXT_GENERATION:
        if request.get(flag.keyword):
            raise UsageError(
                f"{flag.names[0]} cannot go with --task {task}, whose inputs and outputs are those that"
                " onnxruntime-genai expects: leave one out"
            )
    return task


def build_options(request: Request, *, advise: bool = False) -> Options:
    """Return how the model becomes a file. `advise` is for a caller that shows advice on transposes."""
    is_opset_given = request.get("opset") is not None
    return Options(
        opset=int(request["opset"]) if is_opset_given else DEFAULT_OPSET,
        is_opset_given=is_opset_given,
        inputs_as_nchw=as_list(request.get("inputs_as_nchw")),
        outputs_as_nchw=as_list(request.get("outputs_as_nchw")),
        renaming=Renaming(
            _new_names(request, "inputs"),
            _new_names(request, "outputs"),
            bool(request.get("use_graph_names")),
        ),
        graph_name=request.get("name"),
        custom_ops=_custom_ops(request.get("custom_ops")),
        domains=_domains(request.get("extra_opset")),
        keep_unsupported=bool(request.get("continue_on_error")),
        decoded_inputs=bool(request.get("decoded_inputs")),
        constants=as_pairs(request.get("constants"), "--constant", "NAME=VALUE, such as training=false"),
        input_types=as_pairs(request.get("input_types"), "--input-types", "NAME=TYPE, such as ids=int64"),
        output_types=as_pairs(request.get("output_types"), "--output-types", "NAME=TYPE, such as y=int64"),
        metadata=_metadata(request.get("metadata")),
        optimize=is_on(request, "optimize"),
        max_rank=request.get("max_rank"),
        targets=as_list(request.get("target")),
        target_python=target_python(request.get("target_python")),
        external_data=bool(request.get("large_model")),
        advise=advise,
        explain=bool(request.get("verbose")),
        precision=_precision(request),
        allows_float32_for_float64=request.get("precision") == FLOAT32,
        fits_int32=as_list(request.get("fits_int32")),
        plot=_plot_path(request.get("plot")),
    )


def build_verification(request: Request) -> Verification | None:
    """Return how the file is checked, or None if the user has turned verification off."""
    is_required = bool(request.get("require_verified"))
    test_data = request.get("test_data")
    rtol, atol = _tolerance(request.get("rtol")), _tolerance(request.get("atol"))
    if not is_on(request, "verify"):
        if is_required:
            raise UsageError("--require-verified cannot go with --no-verify (verify=False): leave one out")
        if test_data is not None:
            raise UsageError(
                "--test-data needs the source's outputs, so it cannot go with --no-verify (verify=False):"
                " leave one out"
            )
        return None
    return Verification(
        sample_inputs=_sample_inputs(request),
        rtol=rtol,
        atol=atol,
        op_libraries=_op_libraries(request),
        is_required=is_required,
        test_data=None if test_data is None else Path(test_data),
    )


def split_budget(request: Request) -> tuple[Precision | None, Request]:
    """Return the error budget that a finished file is held to, if any, and the request without that budget.

    This is for `flow2onnx verify`, which has no `--precision`: that keyword can only come from the file's
    metadata. So `min_snr` may come without it here, as for a file of another converter.
    """
    name, min_snr = request.get("precision"), _min_snr(request)
    rest = {**request, "precision": name if name == FLOAT32 else None, "min_snr": None}
    if min_snr is None:
        return None, rest
    label = name if name in DEFAULT_MIN_SNR else "the file"
    return Precision(label, min_snr, _sample_inputs(request), is_plotted=False), rest


def is_on(request: Request, keyword: str) -> bool:
    """Tell whether a step that runs by default is to run."""
    return request.get(keyword) is None or bool(request[keyword])


def as_list(names: str | Sequence[str] | None) -> list[str]:
    """Return names as a list. One name may be given by itself, and None is no name."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def as_pairs(given: Mapping[str, Any] | str | Sequence[str] | None, flag: str, form: str) -> dict[str, Any]:
    """Return a mapping as a dict, or parse texts of the form `KEY=VALUE`. `form` shows that in an error."""
    if isinstance(given, Mapping):
        return dict(given)
    pairs = {}
    for text in as_list(given):
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise UsageError(f"{flag}: write {text!r} as {form}")
        pairs[key] = value
    return pairs


def _tolerance(value: float | str | None) -> float | None:
    """Return a tolerance as a number, and refuse one that is negative, infinite or NaN."""
    if value is None:
        return None
    if not 0 <= float(value) < math.inf:
        raise UsageError(f"{value} is no tolerance: choose a number from 0 up")
    return float(value)


def output_path(given: str | None, default_name: str) -> Path:
    """Return the file to write. A path that ends in a slash is a folder, where it gets its default name."""
    if given and not given.endswith(("/", os.sep)):
        return Path(given)
    return Path(given or "", default_name)


def _custom_ops(given: Mapping[str, str] | Sequence[str] | None) -> dict[str, str]:
    """Return the domain of each op to keep. `A:my.domain` names one, and a bare `A` gets "", the default."""
    if isinstance(given, Mapping):
        return dict(given)
    parts = [text.partition(":") for text in as_list(given)]
    return {op: domain for op, _, domain in parts}


def _domains(given: Mapping[str, int] | Sequence[str] | None) -> dict[str, int]:
    """Return the version of each domain, from a mapping or from texts such as `com.microsoft:1`."""
    if isinstance(given, Mapping):
        return dict(given)
    versions = {}
    for text in as_list(given):
        domain, _, version = text.rpartition(":")
        if not domain or not version.isdecimal():
            raise UsageError(f"--extra-opset: write {text!r} as DOMAIN:VERSION, such as com.microsoft:1")
        versions[domain] = int(version)
    return versions


def _metadata(given: Mapping[str, object] | Sequence[str] | None) -> dict[str, str]:
    """Return the user's metadata as texts.

    A path stands for the content of that file, and so does `KEY=@FILE` on the command line. Any other value
    that is no text, such as a list of labels, is stored as JSON.
    """
    texts = {}
    for key, value in as_pairs(given, "--metadata", "KEY=VALUE or KEY=@FILE").items():
        if key.startswith(OUR_METADATA):
            raise UsageError(f"the metadata keys {OUR_METADATA}* are flow2onnx's own: choose another key")
        if not isinstance(given, Mapping) and value.startswith("@"):
            value = Path(value[1:])
        if isinstance(value, os.PathLike):
            value = _read_text(Path(value))
        texts[key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if any("\ud800" <= character <= "\udfff" for character in key + texts[key]):
            raise UsageError(f"the metadata {key!r} holds bytes that are no UTF-8 text, which ONNX requires")
    return texts


def _read_text(file: Path) -> str:
    """Read a file of metadata. It gives the same text whether Windows or Linux has saved it."""
    try:
        if file.stat().st_size > _LARGEST_METADATA:
            raise UsageError(f"{file} has over 64 MiB, which is too much for metadata: ship it as a file")
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"the metadata file {file} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"the metadata file {file} is no UTF-8 text: save it as UTF-8") from error


def _op_libraries(request: Request) -> list[str]:
    """Return the full path of each library of custom ops, since the loader ignores the current folder."""
    libraries = as_list(request.get("load_op_libraries"))
    for library in libraries:
        if not os.path.isfile(library):
            raise UsageError(f"the op library {library} does not exist: check --load_op_libraries")
    return [os.path.abspath(library) for library in libraries]


def _new_names(request: Request, side: str) -> Mapping[str, str] | Sequence[str]:
    """Return the new names of one side, which is "inputs" or "outputs".

    They come as a mapping, as `OLD=NEW` for each, or as a plain list. A plain list goes with the names in
    `--inputs` or `--outputs` if that flag is given, and else with the model's own order.
    """
    given = request.get(f"rename_{side}")
    if isinstance(given, Mapping):
        return given
    new, old = as_list(given), as_list(request.get(side))
    if new and all("=" in name for name in new):
        return dict(name.split("=", 1) for name in new)
    if not (old and new):
        return new
    if len(old) != len(new):
        raise UsageError(f"--rename-{side} needs one name for each of --{side}: {', '.join(old)}")
    without_shapes = [name.partition("[")[0] for name in old]
    return dict(zip(without_shapes, new))


def _sample_inputs(request: Request) -> SampleInputs | None:
    given = request.get("sample_inputs")
    if given is None or isinstance(given, Mapping):
        return given
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if not (isinstance(given, list | tuple) and given and all(isinstance(each, Mapping) for each in given)):
        raise UsageError(
            "sample_inputs takes a path, a dict of arrays by input name, or a list of such dicts"
        )
    return given


def _min_snr(request: Request) -> float | None:
    min_snr: float | None = request.get("min_snr")
    if min_snr is not None and not math.isfinite(min_snr):
        raise UsageError(f"--min-snr {min_snr} is no ratio: give a number of dB, such as 20")
    return min_snr


def _precision(request: Request) -> Precision | None:
    """Return the lower precision that is asked for, or None for float32, which has no error budget."""
    name, min_snr, samples = request.get("precision"), _min_snr(request), _sample_inputs(request)
    if name is None or name == FLOAT32:
        if min_snr is not None:
            raise UsageError(
                "--min-snr needs --precision below float32; in float32, --rtol and --atol set the tolerance"
            )
        return None
    if name not in DEFAULT_MIN_SNR:
        choices = ", ".join([*DEFAULT_MIN_SNR, FLOAT32])
        raise UsageError(f"there is no precision {name!r}: choose from {choices}")
    if name == "int8" and samples is None and not request.get("task"):  # a language model writes its own
        raise UsageError("--precision int8 needs --sample-inputs to calibrate on; int8-dynamic needs none")
    budget = DEFAULT_MIN_SNR[name] if min_snr is None else min_snr
    return Precision(name, budget, samples, is_plotted=request.get("plot") is not None)


def _plot_path(given: str | os.PathLike[str] | None) -> Path | None:
    """Return where to draw the plot. If it cannot be drawn, refuse now and not after a long run."""
    if given is None:
        return None
    if Path(given).suffix.lower() not in (".svg", ".png"):
        raise UsageError(f"--plot draws as .svg or .png, and {given} is neither: name such a file")
    if find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: run `pip install 'flow2onnx[plot]'`")
    return Path(given)
