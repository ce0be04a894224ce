"""Writes the tiny model's tokenizer and configs, shaped like those of Qwen3.5-35B-A3B.

usage: prepare.py MODELS_FOLDER OUT_FOLDER
"""

import json
import pathlib
import random
import shutil
import sys
from typing import Any

import tasks
from batches import Encoder
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)


def main(source: pathlib.Path, out: pathlib.Path) -> None:
    def read(model: str, name: str) -> dict[str, Any]:
        return json.loads((source / model / name).read_text())

    def write(name: str, value: dict[str, Any]) -> None:
        (out / name).write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n")

    out.mkdir(parents=True, exist_ok=True)
    shutil.copy(source / "Qwen3.5-35B-A3B/chat_template.jinja", out)
    settings = read("Qwen3.5-0.8B", "tokenizer_config.json")
    added = list(settings["added_tokens_decoder"].values())[:26]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(settings["pretokenize_regex"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False, trim_offsets=False),
        ]
    )
    tokenizer.post_processor = processors.ByteLevel(
        add_prefix_space=False, use_regex=False, trim_offsets=False
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(out / "tokenizer.json"))

    r, encoder = random.Random(0), Encoder(out)
    texts = [encoder.text(tasks.sample(r, chars=r.choice([0, 0, 0, 2000]))) for _ in range(8000)]
    for piece in [token["content"] for token in added] + tasks.UNICODE[
        -12:
    ]:  # these characters stay split into bytes
        texts = [text.replace(piece, "\n") for text in texts]
    tokenizer.train_from_iterator(
        texts,
        trainers.BpeTrainer(
            vocab_size=1990, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
        ),
    )
    for token in added:
        tokenizer.add_tokens([AddedToken(token["content"], special=token["special"], normalized=False)])
    tokenizer.save(str(out / "tokenizer.json"))
    id_of = tokenizer.token_to_id
    settings["added_tokens_decoder"] = {str(id_of(token["content"])): token for token in added}
    settings["extra_special_tokens"] = {
        k: v for k, v in settings["extra_special_tokens"].items() if "audio" not in k
    }
    settings.pop("chat_template")
    write("tokenizer_config.json", settings | {"model_max_length": 32768})

    config = read("Qwen3.5-35B-A3B", "config.json")
    config |= {
        "image_token_id": id_of("<|image_pad|>"),
        "video_token_id": id_of("<|video_pad|>"),
        "vision_start_token_id": id_of("<|vision_start|>"),
        "vision_end_token_id": id_of("<|vision_end|>"),
    }
    config["text_config"] |= {
        "eos_token_id": id_of("<|endoftext|>"),
        "hidden_size": 256,
        "num_hidden_layers": 8,
        "vocab_size": 2048,
        "layer_types": config["text_config"]["layer_types"][:8],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "max_position_embeddings": 32768,
    }
    config["vision_config"] |= {
        "depth": 2,
        "hidden_size": 128,
        "num_heads": 2,
        "intermediate_size": 272,
        "out_hidden_size": 256,
    }
    write("config.json", config)
    write(
        "generation_config.json",
        read("Qwen3.5-35B-A3B", "generation_config.json")
        | {
            "bos_token_id": id_of("<|endoftext|>"),
            "pad_token_id": id_of("<|endoftext|>"),
            "temperature": 0.6,
            "eos_token_id": [id_of("<|im_end|>"), id_of("<|endoftext|>")],
        },
    )
    for name, most in [
        ("preprocessor_config.json", 144 * 1024),
        ("video_preprocessor_config.json", 8 * 36 * 1024),
    ]:
        processor = read("Qwen3.5-0.8B", name)
        processor["size"]["longest_edge"] = most
        write(name, processor)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]))
