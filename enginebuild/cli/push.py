"""`enginebuild push`. It needs the spec, the lock file and the engines' files, and neither Docker nor TensorRT."""

import argparse

from enginebuild.cli import flags, text
from enginebuild.commands.push import Pushed, push
from enginebuild.common import words


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="oci://HOST/REPO:TAG", help="the image to write")
    flags.add_goals(parser)
    flags.add_json(parser)
    flag = parser.add_argument
    flag("--base", metavar="IMAGE", help="put the engines on top of this image, such as Triton's")
    flag("--remote", metavar="URL", help="the shared cache, for engines that are not on this machine")
    flag("--require-verified", action="store_true", help="refuse engines that were never run on a GPU")
    flag("--require-checked", action="store_true", help="refuse artifacts that were never checked")


def run(args: argparse.Namespace) -> int:
    with flags.session(args) as session:
        pushed = push(session, args.image, args.base)
    text.say(_summary(pushed), error=args.json)
    if args.json:
        layers = [layer._asdict() for layer in pushed.layers]
        image = pushed.image
        text.print_json({"version": 1, "ok": True, "image": image.name, "digest": image.digest, "layers": layers})
    return 0


def _summary(pushed: Pushed) -> str:
    uploaded = [layer for layer in pushed.layers if layer.uploaded]
    lines = [f"uploaded {layer.path} ({text.size(layer.size)})" for layer in uploaded if layer.path]
    size = text.size(sum(layer.size for layer in uploaded))
    lines.append(f"{len(uploaded)} of {words.counted(len(pushed.layers), 'layer')} uploaded ({size})")
    lines.append(f"pushed {pushed.image.name}")
    return "\n".join(lines)
