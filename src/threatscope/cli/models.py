"""Commands that describe a network, or run a model on images."""

from pathlib import Path
from typing import Annotated

import typer

from threatscope.cli.common import Json, Model, pairs, print_json, print_lines, print_table
from threatscope.errors import ImageError, ThreatscopeError, UsageError
from threatscope.files import write_whole


def model(
    network: Annotated[str, typer.Argument(help="gema, gema-seg, lim, fer, eod, or a stock one such as yolov8n.")],
    classes: Annotated[int, typer.Option(min=1, max=10_000, help="How many classes it detects.")],
    size: Annotated[str | None, typer.Option(help="By default, the paper's.")] = None,
    switches: Annotated[
        list[str] | None, typer.Option("--set", metavar="SWITCH=VALUE", help="Such as attention=false.")
    ] = None,
    image_size: Annotated[int, typer.Option(min=64, max=4096, help="For GFLOPs.")] = 640,
    as_json: Json = False,
) -> None:
    """Show a network's layers and its cost."""
    from threatscope.config.networks import Network, network_values
    from threatscope.config.overrides import value_of

    try:
        given = {key: value_of(text) for key, text in pairs(switches, "--set").items()}
        described = Network.parse(network_values(network, size) | given, network)
    except (ValueError, ThreatscopeError) as error:
        raise UsageError(str(error)) from None

    from threatscope.nn.cost import gflops, layers, parameters
    from threatscope.nn.networks import build

    built = build(described, classes)
    cost = {"parameters": parameters(built), "gflops": gflops(built, image_size)}
    if as_json:
        print_json(cost | {"network": described.model_dump(), "layers": layers(built)})
        return
    print_table(
        ["Layer", "Reads", "Kind", "Parameters"],
        [[one.index, str(one.reads), one.kind, one.parameters] for one in layers(built)],
    )
    print(
        f"\n{network} at size {described.size}, {classes} classes: "
        f"{cost['parameters']:,} parameters, {cost['gflops']} GFLOPs at {image_size} px"
    )


def scan(
    model: Model,
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Image files or folders.")],
    as_json: Json = False,
) -> None:
    """Decide on each image: clear, review, alarm, or error if it cannot be read."""
    from threatscope.api import Detector
    from threatscope.data.formats.tree import Tree, list_files
    from threatscope.progress import say

    files = []
    for source in sources:
        if not (names := Tree(source, list_files(source), "").images if source.is_dir() else [""]):
            raise UsageError(f"{source} holds no images.")
        files += [source / name for name in names]
    detector, unreadable = Detector.load(model), False
    if detector.manifest.synthetic:
        say(f"{model} was trained on synthetic images. Its decisions on real ones mean nothing.")
    for result in detector.stream(files):
        unreadable |= result.decision == "error"
        if as_json:
            print_json(result.as_json())
        else:
            seen = ", ".join(f"{one.name} {one.score:.2f}" for one in result.detections)
            print_lines([f"{result.decision:6}  {result.source}  {result.error or seen}".rstrip()])
    raise typer.Exit(1 if unreadable else 0)


def explain(
    model: Model,
    image: Path,
    out: Annotated[Path, typer.Argument(help="The folder for the pictures.")],
    layers: Annotated[
        list[int] | None, typer.Option("--layer", help="Draw this layer's feature maps instead. Repeat for more.")
    ] = None,
) -> None:
    """Draw a Grad-CAM++ heat map for each detection in an image, or layers' feature maps."""
    from threatscope.api import Detector
    from threatscope.data.pictures import encoded
    from threatscope.inference.explain import explain, feature_picture, heat_picture

    detector = Detector.load(model)
    try:
        pixels = detector.decoded(image)
    except ImageError as error:
        raise ImageError(f"{image}: {error}.") from None
    pictures = {f"layer-{layer}": (feature_picture(detector, pixels, layer), "") for layer in layers or []} or {
        f"detection-{number}": (heat_picture(pixels, one), f"  {one.detection.name} {one.detection.score:.2f}")
        for number, one in enumerate(explain(detector, pixels), 1)
    }
    for name, (picture, caption) in pictures.items():
        write_whole(path := out / f"{image.stem}-{name}.png", encoded(picture, ".png"))
        print_lines([f"{path}{caption}"])
    if not pictures:
        print("Nothing was detected, so there is nothing to explain.")
