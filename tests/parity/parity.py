"""Checks that qwick gives the logits of transformers. Exits with 0 if so, 1 if not, and 2 on an error."""

import argparse
import sys
import tempfile
from pathlib import Path

RANDOM_LAYERS = 4


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run parity", description=__doc__)
    parser.add_argument("model", help="a folder, a hub name, or 'tiny'")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="qwick's back end (default: cpu)"
    )
    parser.add_argument(
        "--layers",
        type=_positive,
        metavar="N",
        help=f"keep only the first N layers (default: all, or {RANDOM_LAYERS} with --random-weights)",
    )
    parser.add_argument(
        "--random-weights", action="store_true", help="draw trained-like weights; only config.json is needed"
    )
    parser.add_argument(
        "--context",
        type=_positive,
        default=2100,
        metavar="N",
        help="tokens of the long context (default: 2100)",
    )
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    arguments = parse_arguments(argv)
    # These bring in torch, which takes seconds: --help and a mistyped flag need not wait for it.
    from parity_check import (
        Comparison,
        ParityError,
        check_memory,
        find_model,
        format_findings,
        reference_device,
    )
    from parity_drafts import DraftComparison
    from parity_modes import make_workload
    from parity_pictures import PictureComparison, add_random_tower, has_tower
    from parity_weights import (
        has_mtp_layer,
        read_config,
        text_part,
        with_first_layers,
        write_random_checkpoint,
    )

    try:
        folder = find_model(arguments.model, needs_weights=not arguments.random_weights)
        config = read_config(folder)
        if num_layers := arguments.layers or (arguments.random_weights and RANDOM_LAYERS):
            config = with_first_layers(config, num_layers)
        if arguments.random_weights and "vision_config" in config:
            config["vision_config"]["depth"] = num_layers
        check_memory(config, arguments.device)
        weights = "random" if arguments.random_weights else "its own"
        num_layers = text_part(config)["num_hidden_layers"]
        print(f"{arguments.model}: {num_layers} layers, {weights} weights, on {arguments.device}", flush=True)
        with tempfile.TemporaryDirectory(prefix="qwick-parity-") as work:
            if arguments.random_weights:
                folder = Path(work) / "model"
                with_mtp = bool(text_part(config).get("mtp_num_hidden_layers"))
                write_random_checkpoint(config, folder, reference_device(arguments.device), with_mtp=with_mtp)
                if "vision_config" in config:
                    add_random_tower(config, folder, reference_device(arguments.device))
            workload = make_workload(arguments.context)
            findings = Comparison(folder, config, arguments.device, workload, Path(work)).findings()
            if has_mtp_layer(folder):
                findings += DraftComparison(folder, config, arguments.device, Path(work)).findings()
            if has_tower(folder):
                findings += PictureComparison(folder, config, arguments.device, Path(work)).findings()
    except (ParityError, OSError) as error:
        print(f"parity: {error}", file=sys.stderr)
        return 2
    print(format_findings(findings))
    return 0 if all(finding.passes for finding in findings) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
