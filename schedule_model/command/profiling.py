"""`lightning schedule profile`."""

from dataclasses import replace

from schedule_model.checks import Fields
from schedule_model.command import Recipes, model_options
from schedule_model.command.arguments import Parser, Values, checked_outputs, given, path
from schedule_model.command.printing import show
from schedule_model.costs.measured import Profile
from schedule_model.errors import UserError
from schedule_model.wording import size_text, table, time_text


def run(options: list[str], recipes: Recipes) -> None:
    parser = Parser("profile", "Measure each layer's times and sizes, and the link between ranks.")
    add = parser.add_argument
    add("--output", type=path, required=True, help="the .json file to write")
    add("--micro_batch_size", action=Values, default=1, help="the sizes that a plan may choose from; by default 1")
    add("--device", choices=("cpu", "cuda"), help="by default CUDA if there is any")
    add("--ranks", type=int, help="processes that measure at once; by default 2, or 1 with a single GPU")
    add("--threads", type=int, help="for each rank; by default an equal share of the cores")
    add("--precision", help="32-true (the default), bf16-mixed or bf16-true")
    add("--rounds", type=int, help="how often to time each layer; by default 10")
    args = model_options.parse(parser, options, "the model")
    checked_outputs([args.output], [".json"], [args.transformers, *(args.config or [])])
    record = model_options.record_from(args, recipes)
    if record is None:
        raise UserError("Name the model with --config, --transformers or --function.")
    build = model_options.builder_for(Fields(record, "The model"), recipes, from_user=True)

    from schedule_model.running.profiler import profile

    sizes = args.micro_batch_size if isinstance(args.micro_batch_size, list) else [args.micro_batch_size]
    measured = profile(build, sizes, **given(args, "device", "ranks", "threads", "precision", "rounds"))
    if model_options.speaks():
        replace(measured, model=record).save(args.output)
        show(_text(measured))


def _text(profile: Profile) -> str:
    size = max(profile.by_size)
    rows = []
    for name, layer in zip(profile.layer_names, profile.by_size[size], strict=True):
        times = (layer.forward_ms, layer.backward_ms, layer.backward_input_ms, layer.backward_weight_ms)
        sizes = (layer.activation_bytes, layer.output_bytes)
        rows.append([name, *(f"{time:,.2f}" for time in times), *map(size_text, sizes)])
    header = ("layer", "forward", "backward", "input", "weight", "activations", "output")
    link = "With one rank no link was measured, so a plan for several needs --bandwidth."
    if profile.link:
        link = f"A transfer takes {time_text(profile.link.latency_ms)}, and moves {profile.link.bandwidth:.3g} GB/s."
    return (
        f"{profile.description}\nMilliseconds at a micro-batch size of {size}:\n\n{table(header, rows)}\n\n"
        f"The gap between actions is {time_text(profile.gap_ms)}. {link}"
    )
