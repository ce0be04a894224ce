"""Writes reference outputs of the MTP head, which transformers does not run.

usage: drafts.py MODEL_FOLDER OUT.jsonl

Row t of `draft_ids` and `draft_logprobs` holds the head's three best guesses for token t + 2,
from the main model's state at token t and the embedding of token t + 1.
"""

import json
import pathlib
import random
import sys

import tasks
import torch
from batches import Encoder
from train import CHUNK, Tiny, load


def main(folder: pathlib.Path, out: pathlib.Path) -> None:
    torch.set_grad_enabled(False)
    model, encoder, r = Tiny(folder), Encoder(folder), random.Random(1)
    load(model, folder)
    with out.open("w") as file:
        for _ in range(3):
            ids = encoder.tokenizer.encode(tasks.story_text(r)).ids
            width = (len(ids) // CHUNK + 1) * CHUNK
            steps = torch.arange(width)
            batch = {
                "width": width,
                "offsets": steps,
                "positions": steps.expand(3, -1),
                "bounds": torch.tensor([0, width]),
            }
            x = model.model.language_model.embed_tokens(torch.tensor(ids + [0] * (width - len(ids))))
            drafted = model.draft(x.roll(-1, 0), model.decode(x, batch)[0], batch)
            best = model.lm_head(drafted[: len(ids) - 1]).log_softmax(-1).topk(3)
            logprobs = [[round(v, 3) for v in row] for row in best.values.tolist()]
            file.write(
                json.dumps({"ids": ids, "draft_ids": best.indices.tolist(), "draft_logprobs": logprobs})
                + "\n"
            )


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]))
