"""A real model from the hub answers as transformers does."""

import os

import pytest
from support.server import Server, user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 32
CONVERSATIONS = [
    user("What is the capital of France?"),
    user("Write a Python function that adds two numbers."),
    [
        {"role": "system", "content": "Answer in one sentence."},
        *user("My name is Zoë."),
        {"role": "assistant", "content": "Hello, Zoë!"},
        *user("Why is the sky blue?"),
    ],
]


@pytest.fixture(scope="module")
def reference():
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        models = [
            transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
            for dtype in (torch.float32, torch.bfloat16)
        ]
    except OSError as error:
        pytest.skip(f"the hub cannot supply {MODEL}: {error}")

    def logprobs(tokens):
        """For each precision, [position, token]."""
        with torch.no_grad():
            return [model(torch.tensor([tokens])).logits[0].float().log_softmax(-1) for model in models]

    return tokenizer, logprobs


@pytest.fixture(scope="module")
def real_client(reference):
    offline = os.environ.get("HF_HUB_OFFLINE", "0")
    with Server(MODEL, "--max-model-len", 512, HF_HUB_OFFLINE=offline) as running, running.client() as opened:
        yield opened


@pytest.mark.parametrize("messages", CONVERSATIONS, ids=["capital", "code", "turns"])
def test_greedy_replies(reference, real_client, messages):
    tokenizer, logprobs = reference
    reply = real_client.chat.completions.create(
        model=MODEL,
        messages=messages,
        temperature=0,
        max_tokens=MAX_TOKENS,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )
    (choice,) = reply.choices
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert reply.prompt_token_ids == prompt
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True).rstrip()
    assert (choice.finish_reason == "stop") == (choice.token_ids[-1] == tokenizer.eos_token_id)

    # Fed our tokens, transformers must choose each of them too, unless its best two are within the tolerance:
    # twice its own BF16 error on those two.
    exact, rounded = (rows[len(prompt) - 1 : -1] for rows in logprobs(prompt + choice.token_ids))
    best = exact.topk(2)
    tolerance = 2 * (rounded.gather(1, best.indices) - best.values).abs().max().item()
    for step, (token, entry) in enumerate(zip(choice.token_ids, choice.logprobs.content, strict=True)):
        assert exact[step, token] >= best.values[step, 0] - tolerance
        assert entry.logprob == pytest.approx(exact[step, token].item(), abs=tolerance)
    if messages is CONVERSATIONS[0]:
        assert "Paris" in choice.message.content
