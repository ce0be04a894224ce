"""Sound inputs for the fuzzers to start from: seeds.py HARNESS FOLDER."""

import json
import math
import re
import struct
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from support.apis import function_tool, to_messages, to_responses
from support.program import ROOT, TINY_MODEL

# Two of the tiny model's layers, one of each kind, and its MTP layer, by their new numbers.
LAYERS = {"0": "0", "3": "1", "8": "2"}
CHATML = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def join(*parts):
    return b"\n~~\n".join(
        part if isinstance(part, bytes) else (part if isinstance(part, str) else json.dumps(part)).encode()
        for part in parts
    )


def renumber(name, prefix):
    """None for a tensor of a layer that is left out."""
    found = re.match(rf"({prefix}\.)(\d+)(.*)", name)
    if not found:
        return name
    return found[1] + LAYERS[found[2]] + found[3] if found[2] in LAYERS else None


def safetensors_seed(config, tensors, has_index=False):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * {"F32": 4, "I32": 4, "F8_E4M3": 1}.get(dtype, 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    index = [{"weight_map": dict.fromkeys(tensors, "a.safetensors")}] if has_index else []
    return join(config, end, header, *index)


def safetensors():
    config = json.loads((TINY_MODEL / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    tensors = {}
    for shard in sorted(TINY_MODEL.glob("*.safetensors")):
        data = shard.read_bytes()
        for name, entry in json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]]).items():
            if "dtype" in entry and (name := renumber(name, "model.language_model.layers")):
                tensors[name] = entry["dtype"], entry["shape"]
    yield safetensors_seed(config, tensors)

    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 128, "rms_norm_eps": 1e-6}
    config |= {"max_position_embeddings": 512, "rope_theta": 1e4, "tie_word_embeddings": True}
    plain = {"model.embed_tokens.weight": ("BF16", [128, 128]), "model.norm.weight": ("F32", [128])}
    plain |= {f"model.layers.0.{n}_layernorm.weight": ("F16", [128]) for n in ("input", "post_attention")}
    names = [f"self_attn.{n}" for n in "qkvo"] + [f"mlp.{n}" for n in ("gate", "up", "down")]
    fp8 = {"weight": ("F8_E4M3", [128, 128]), "weight_scale_inv": ("F32", [1, 1])}
    gptq = {"qweight": ("I32", [16, 128]), "qzeros": ("I32", [1, 16]), "scales": ("F16", [1, 128])}
    for quantization, parts in (
        (None, {"weight": ("BF16", [128, 128])}),
        ({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}, fp8),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False}, gptq),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, gptq | {"qweight": ("I32", [128, 16])}),
    ):
        tensors = plain | {f"model.layers.0.{n}_proj.{part}": parts[part] for n in names for part in parts}
        yield safetensors_seed(config | {"quantization_config": quantization}, tensors, not quantization)


def gguf():
    from gguf import GGUFReader

    def text(value):
        return struct.pack("<Q", len(value.encode())) + value.encode()

    def typed(value):
        if isinstance(value, list):
            items = [typed(item) for item in value]
            return struct.pack("<I4sQ", 9, items[0], len(items)) + b"".join(item[4:] for item in items)
        if isinstance(value, str):
            return struct.pack("<I", 8) + text(value)
        code, number = {bool: ("?", 7), int: ("i", 5), float: ("f", 6)}[type(value)]
        return struct.pack(f"<I{code}", number, value)

    reader = GGUFReader(ROOT / "tiny-model/gguf/tiny-IQ2_M.gguf")
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    keys |= {
        "qwen35moe.block_count": 3,
        "qwen35moe.full_attention_interval": 2,
        "qwen35moe.attention.recurrent_layers": [True, False, False],
        "qwen35moe.vocab_size": 2048,
        "tokenizer.ggml.tokens": ["a", "b", "Ġ", "ab", "<|im_end|>"],
        "tokenizer.ggml.token_type": [1, 1, 1, 1, 3],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.eos_token_id": 4,
        "tokenizer.ggml.padding_token_id": 4,
        "tokenizer.chat_template": CHATML,
    }
    tensors = [
        text(name)
        + struct.pack(f"<I{len(each.shape)}Q", len(each.shape), *each.shape)
        + struct.pack("<IQ", each.tensor_type, each.data_offset - reader.data_offset)
        for each in reader.tensors
        if (name := renumber(each.name, "blk"))
    ]
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    yield b"".join([head, *(text(key) + typed(value) for key, value in keys.items()), *tensors])


TOOL = function_tool("read", path="string", lines={"anyOf": [{"type": "integer"}, {"type": "null"}]})
CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "é"}'}}
MESSAGES = [
    {"role": "system", "content": "s"},
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": "", "reasoning_content": "b", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "c"},
]


def jinja():
    call = {"function": {"name": "read", "arguments": {"path": "é", "lines": [1.5, None]}}}
    messages = [
        MESSAGES[0],
        {"role": "user", "content": "a"},
        MESSAGES[2] | {"tool_calls": [call]},
        MESSAGES[3],
    ]
    for path in sorted((ROOT / "src/chat/templates").glob("*.jinja")):
        yield join(path.read_bytes(), {"messages": messages, "tools": [TOOL], "add_generation_prompt": True})
    for source in (
        "{% for k, v in d | dictsort if v %}{{ loop.previtem ~ k ~ v | tojson(indent=2) }}{% endfor %}",
        "{{ s.rsplit(' ', 1)[-1][1:-1:2].strip('é') ~ s.replace('a', 'b', 1) | indent(2) ~ s.splitlines() }}",
        "{{ (n // 2, n % -3, n ** 2, -n / 4, n * [1], 'a%s' % n, '{0}{{'.format(s), range(1, n, 2)[::-1]) }}",
        "{% macro f(a, b=1) %}{% set x | trim %} {{ a }}{% endset %}{{ x }}{% endmacro %}{{ f(n, b=d) }}",
        "{{ [d] | selectattr('a', 'in', [{}]) | map(attribute='b') | join(s) }}{{ strftime_now('%Y') }}",
        "{# c -#} {% raw %}{{{% endraw %}{{ '\\u00e9\\x41\\101' if 1 < 1.5e1 <= n is odd else s | int }}",
        "{% set ns = namespace(a=s | upper | list) %}{% set ns.a = ns.a | sort | unique | list %}{{ ns.a }}",
    ):
        yield join(source, {"s": " aé 中\r\nb ", "n": 7, "d": {"b": [1.5, None], "a": {}}})


def tokenizer():
    split = {"type": "Split", "pattern": {"Regex": " ?[\\p{L}\\s]+|(?i:'s)|\\s+(?!\\S)"}}
    single = [{"SpecialToken": {"id": "s"}}, {"Sequence": {}}]
    definition = {
        "added_tokens": [
            {"id": 6, "content": "<|im_end|>", "special": True},
            {"id": 7, "content": "é", "normalized": True},
        ],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits"}, split, {"type": "ByteLevel"}],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "special_tokens": {"s": {"ids": [6]}},
        },
        "model": {
            "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4, "Ã": 5},
            "merges": [["a", "b"], "Ġ ab"],
            "ignore_merges": False,
        },
    }
    config = {"added_tokens_decoder": {"9": {"content": "x"}}, "eos_token": {"content": "x"}}
    for settings in ("", config | {"chat_template": [{"name": "default", "template": CHATML}]}):
        yield join(definition, settings, "ab abbb<|im_end|>e\u0301 12's  xü")


def tool_calls():
    for line in (ROOT / "tests/data/parser-cases.jsonl").read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        settings = 64 + case["thinking_open"] + 2 * (case["format"] != "xml") + 16 * (case["finish"] != "eos")
        yield join(chr(settings), case["tools"], case["output"])
    strict = function_tool(
        "read", True, a={"type": ["string", "array"], "pattern": "^a{1,2}$", "maxItems": 1}
    )
    yield join("@", [strict], '<tool_call>\n<function=read>\n<parameter=a>\n["b"]\n</parameter>\n</function>')


def requests():
    said = "a</think>b<tool_call>\n<function=read>\n<parameter=path>\né\n</parameter>\n</function>"
    schema = {"type": "object", "required": ["a"], "$defs": {"n": {"type": "number", "minimum": 0.5}}}
    schema["properties"] = {
        "a": {"type": "string", "pattern": "^[a-c]{1,3}$"},
        "b": {
            "type": "array",
            "items": {
                "anyOf": [{"$ref": "#/$defs/n"}, {"enum": [1, "a"]}, {"type": "string", "maxLength": 9}]
            },
            "minItems": 1,
        },
    }
    strict = {"type": "function", "function": {"name": "read", "strict": True, "parameters": schema}}
    sampling = {"temperature": 0.5, "top_k": 5, "seed": 1, "stop": ["z"], "logit_bias": {"5": 1}}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    seen = [{"role": "user", "content": [picture]}, {"role": "assistant", "content": "a"}, MESSAGES[1]]
    for stream in (False, True):
        for fields in (
            {"tools": [TOOL], "tool_choice": "auto", "thinking": {"type": "enabled", "budget_tokens": 9}},
            {"tools": [strict], "tool_choice": "required"},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}},
            {"messages": seen, "chat_template_kwargs": {"enable_thinking": False}},
        ):
            chat = sampling | {"messages": MESSAGES, "stream": stream} | fields
            yield join("/v1/chat/completions", chat | {"n": 2, "logprobs": True, "top_logprobs": 2}, said)
            yield join("/v1/responses", to_responses(chat), said)
            yield join("/v1/messages", to_messages(chat), said)
        for form in (
            {"regex": "a+[b-d]?"},
            {"choice": ["a", "b"]},
            {"grammar": 'root ::= "a" root | [b]{1,2}'},
        ):
            raw = {"prompt": ["a b", [1, 2]], "echo": True, "logprobs": 2, "structured_outputs": form}
            yield join("/v1/completions", sampling | raw | {"stream": stream}, said)
    group = {"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": "b"}]}
    yield join("/v1/responses", {"input": "a", "tools": [group, {"type": "custom", "name": "read"}]}, said)
    yield join("/v1/messages/count_tokens", to_messages({"messages": MESSAGES}))
    yield join("/tokenize", {"prompt": "a\ud83d" + "A" * 4100, "return_token_strs": True})
    yield join("/detokenize", {"tokens": [1, 200, 2047]})


SEEDS = {each.__name__: each for each in (safetensors, gguf, jinja, tokenizer, tool_calls, requests)}


def write_seeds(harness, folder):
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for index, seed in enumerate(SEEDS[harness]()):
        paths.append(folder / f"seed-{index}")
        paths[-1].write_bytes(seed)
    return paths


if __name__ == "__main__":
    write_seeds(sys.argv[1], Path(sys.argv[2]))
