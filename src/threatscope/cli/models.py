"""Commands that look inside a network."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from threatscope.cli.common import Json, Model, parse_pairs, print_json, print_lines, print_table
from threatscope.core.errors import ImageError, ThreatscopeError, UsageError
from threatscope.core.files import write_atomically


def model(
    network: Annotated[
        str, typer.Argument(help="gema, gema-seg, lim, fer, eod, a stock one such as yolov8n, or the path of your own.")
    ],
    classes: Annotated[int, typer.Option(min=1, max=10_000, help="How many classes it detects.")],
    size: Annotated[
        str | None, typer.Option(help="The network's size, such as n or m. By default, its paper's.")
    ] = None,
    switches: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="SWITCH=VALUE",
            help="Change a part of the network, such as attention=false or backbone=resnet18, or give an "
            "argument to your own.",
        ),
    ] = None,
    image_size: Annotated[
        int, typer.Option(min=64, max=4096, help="The input's side in pixels, for counting GFLOPs.")
    ] = 640,
    as_json: Json = False,
) -> None:
    """Show a network's layers and its cost."""
    from threatscope.config.networks import Network, network_values
    from threatscope.config.overrides import parse_value
    from threatscope.config.parts import Part, looks_like_part
    from threatscope.config.paths import ProjectPaths

    try:
        changes = {key: parse_value(text) for key, text in parse_pairs(switches, "--set").items()}
        if looks_like_part(network):
            project = ProjectPaths.containing(Path.cwd())
            part = Part.parse({"path": network, "arguments": changes}, network)
            part.locate(project.root if project else Path.cwd(), "NETWORK")
            described = Network.parse(network_values(part, size), network)
        else:
            backbone = str(changes.pop("backbone", None) or "")
            described = Network.parse(network_values(network, size, backbone) | changes, network)
    except (ValueError, ThreatscopeError) as error:
        raise UsageError(str(error)) from None

    from threatscope.models.build import build_model
    from threatscope.models.cost import count_gflops, count_parameters, summarise_layers
    from threatscope.user_code.loading import explain_errors

    with explain_errors(described.code):
        built = build_model(described, classes)
        image_size = built.traits.fixed_image_size or image_size
        cost = {"parameters": count_parameters(built), "gflops": count_gflops(built, image_size)}
    if as_json:
        print_json(cost | {"network": described.model_dump(), "layers": summarise_layers(built)})
        return
    print_table(
        ["Layer", "Reads", "Kind", "Parameters"],
        [[layer.index, str(layer.reads), layer.kind, layer.parameters] for layer in summarise_layers(built)],
    )
    title = f"{network} at size {described.size}" if described.size else network
    print(
        f"\n{title}, {classes} classes: {cost['parameters']:,} parameters, {cost['gflops']} GFLOPs at {image_size} px"
    )


def explain(
    model: Model,
    image: Path,
    out: Annotated[Path, typer.Argument(help="The folder for the pictures.")],
    layers: Annotated[
        list[int] | None, typer.Option("--layer", help="Draw this layer's feature maps instead. Repeat for more.")
    ] = None,
    method: Annotated[
        Literal["layercam", "gradcam++"],
        typer.Option(help="layercam shows the evidence for one detection, and gradcam++ for its class."),
    ] = "layercam",
) -> None:
    """Draw a heat map for each detection in an image, or layers' feature maps."""
    from threatscope.io.drawing import encode_image
    from threatscope.models.heat_maps import Explainer
    from threatscope.runtime.detector import Detector

    detector = Detector.load(model)
    pictures = []  # Each is a part of its file's name, its pixels and a caption.
    if layers:
        try:
            pixels = detector.decode(image)
        except ImageError as error:
            raise ImageError(f"{image}: {error}.") from None
        explainer = Explainer(detector)
        for layer in dict.fromkeys(layers):
            pictures.append((f"layer-{layer}", explainer.feature_picture(pixels, layer), ""))
    else:
        for number, explanation in enumerate(detector.explain(image, method), 1):
            caption = f"  {explanation.detection.name} {explanation.detection.score:.2f}"
            pictures.append((f"detection-{number}", explanation.plot(), caption))
    for name, picture, caption in pictures:
        path = out / f"{image.stem}-{name}.png"
        write_atomically(path, encode_image(picture, ".png"))
        print_lines([f"{path}{caption}"])
    if not pictures:
        print("Nothing was detected, so there is nothing to explain.")
